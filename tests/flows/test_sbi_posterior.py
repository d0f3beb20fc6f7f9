import pytest
import torch

import bridge
from examples.sbi_posterior import exact_posterior, simulate, train

pytestmark = pytest.mark.filterwarnings("ignore:Maximum number of epochs")
SIZES = {"model": "maf", "hidden_features": 16, "num_transforms": 2}


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # sbi writes its logs there.


def test_the_example_finds_the_exact_posterior():
    device = "cuda" if torch.cuda.is_available() else "cpu"  # The emulator would take minutes.
    posterior = train(2000, device, SIZES, max_num_epochs=15, learning_rate=0.01)
    observed = simulate(torch.tensor([0.5, -1.0, 1.0], device=device))
    samples, exact = posterior.sample([2000], x=observed), exact_posterior(observed)
    assert ((samples.mean(0) - exact.mean).abs() < exact.stddev).all()
    torch.testing.assert_close(samples.std(0), exact.stddev, rtol=0.3, atol=0)


def test_it_trains_and_samples_in_the_kernel(device):
    with bridge.trace() as training:
        posterior = train(20, device, SIZES, max_num_epochs=1)
    with bridge.trace() as sampling:
        samples = posterior.sample([4], x=torch.zeros(10, device=device))
    assert training and sampling
    assert samples.shape == (4, 3) and samples.isfinite().all()
