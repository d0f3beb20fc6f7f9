import gc
import logging
import os
from itertools import islice

import pytest
import torch

import bridge
from cupy_kernels.runtime.device import CARD_VARIABLE, CARDS, CPU, get_device

HAS_GPU = torch.cuda.is_available()

# The accuracy rule compares with float64, which TF32 would miss on torch's side too.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# pytest gives a handler to each logger that does not propagate. With one here, Dynamo would write
# out every graph and guard.
logging.getLogger("torch.__trace").propagate = True


def pytest_addoption(parser):
    parser.addoption("--card", choices=list(CARDS), help="hold plans and launches to its limits")


def pytest_configure(config):
    if card := config.getoption("card"):
        os.environ[CARD_VARIABLE] = card  # So that it reaches the processes that tests start.


def pytest_report_header():
    held = f", held to the limits of a {card}" if (card := os.environ.get(CARD_VARIABLE)) else ""
    return f"kernels run on: {torch.cuda.get_device_name() if HAS_GPU else 'the emulator'}{held}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist's worksteal gives each worker one stretch of the tests. Start each with long ones."""
    workers = getattr(config, "workerinput", {}).get("workercount")
    if not workers:
        return
    long = [item for item in items if item.get_closest_marker("long")]
    others = (item for item in items if not item.get_closest_marker("long"))
    ordered = []
    for worker in range(workers):
        end = len(ordered) + (len(items) - len(ordered)) // (workers - worker)
        ordered += long[worker::workers]
        ordered += islice(others, max(0, end - len(ordered)))
    items[:] = [*ordered, *others]


def pytest_collection_finish():
    gc.freeze()  # Later collections need not walk through all that was imported.
    gc.set_threshold(10_000, 5, 5)  # Dynamo makes many short-lived objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    if HAS_GPU:
        torch.cuda.empty_cache()  # Other workers share the card.


@pytest.fixture
def device():
    """Where the real kernels run: the GPU, or else the CPU inside the emulator."""
    if HAS_GPU:
        yield "cuda"
    else:
        with bridge.emulate():
            yield "cpu"


@pytest.fixture
def card():
    """What the plans of tensors on `device` are made for."""
    return get_device(0 if HAS_GPU else CPU)


@pytest.fixture
def planning_only(monkeypatch):
    """Fused chains run as formulas on a GPU too, and no kernel is compiled for them."""
    monkeypatch.setattr("bridge.ops.chain.runs_kernels", lambda tensor: False)
    monkeypatch.setattr("bridge.fuser.interpreter.compile_ahead", lambda steps, given: None)
