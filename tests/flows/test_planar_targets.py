import sys

import pytest
import torch
from tqdm import tqdm

from examples import planar_targets as example


def test_the_normaliser_of_u1():
    assert example.log_normaliser(example.u1, "cpu") == pytest.approx(1.87750, abs=1e-4)


def test_a_fitted_density_integrates_to_one():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    before = example.divergence(example.Posterior(4).to(device), example.u1, device)
    posterior = example.fit(example.u1, 4, 200, device, tqdm(disable=True))
    assert 0 < example.divergence(posterior, example.u1, device) < before / 2
    density = posterior.log_prob(example.grid(10.0, 301, device)).exp()
    assert density.sum().item() * (20 / 300) ** 2 == pytest.approx(1, abs=0.01)


def test_the_script_draws_a_picture(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "targets.png"
    monkeypatch.setattr(example, "DEPTHS", (2,))
    monkeypatch.setattr(
        sys, "argv", ["planar_targets.py", "--steps", "3", "--output", str(picture)]
    )
    example.main()
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.count("KL") == 4
