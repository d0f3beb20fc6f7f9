"""bridge.tune searches, rejects and remembers."""

import json
import multiprocessing

import pytest
import torch

import bridge
from bridge import winners
from bridge.workbench import tuning

SOURCE = """
#ifndef ITEMS
#define ITEMS 1
#endif
static_assert(ITEMS != 5, "five is unlucky");

// Skips the tail when ITEMS does not divide n.
__global__ void twice(const float* x, float* y, int n) {
  int first = (blockIdx.x * blockDim.x + threadIdx.x) * ITEMS;
  if (first + ITEMS <= n) for (int i = first; i < first + ITEMS; ++i) y[i] = 2 * x[i];
}
__global__ void accumulate(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += x[i];
}
"""


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "cache_dir", lambda: tmp_path)
    return winners.winners_path()


@pytest.fixture
def timed(monkeypatch):
    """Stand in for the clock, so that the winner is known: more items and threads are faster."""
    configs = []

    def clock(candidate, *_):
        configs.append(candidate.config)
        return 1e3 / candidate.config["ITEMS"] / candidate.config["threads"]

    monkeypatch.setattr(tuning, "_time", clock)
    return configs


def search(device, n=100, source=SOURCE, items=(1, 2, 3), threads=(32, 64), **changes):
    x = torch.randn(n, device=device)
    arguments = {
        "launch": lambda n, ITEMS, threads: (-(-n // (ITEMS * threads)), threads),
        "reference": lambda x: 2 * x,
        "defines": {"ITEMS": items},
        "shapes": {"threads": threads},
        "progress": False,
    }
    # The output starts out right, so only poison can show that a candidate skips a part of it.
    return bridge.tune(bridge.kernel(source, "twice"), (x, 2 * x, n), **(arguments | changes))


def test_the_fastest_right_candidate_wins(device, timed):
    best = search(device, items=(1, 2, 3, 5), threads=(32, 64, 2048))
    assert best.config == {"ITEMS": 2, "threads": 64}
    assert best.kernel.defines == {"ITEMS": 2}
    reasons = {candidate.label: candidate.rejected for candidate in best.candidates}
    assert "1 of 100 elements were never written, first at [99]" in reasons["ITEMS=3 threads=64"]
    assert "five is unlucky" in reasons["ITEMS=5 threads=32"]
    assert "block 2048" in reasons["ITEMS=1 threads=2048"]
    assert "rejected ITEMS=3 threads=32" in repr(best)
    assert "<td>ITEMS=2 threads=64</td>" in best._repr_html_()

    x, y = torch.randn(2, 1000, device=device)
    best(x, y, 1000)
    assert torch.equal(y, 2 * x)


def test_a_search_with_the_real_clock_shows_progress(device, capsys, store):
    best = search(device, progress=True)
    assert best.config["ITEMS"] in (1, 2)
    assert "compiling" in capsys.readouterr().err
    assert (best.microseconds is not None) == store.exists() == (device == "cuda")
    assert ("timing needs a GPU" in repr(best)) == (device == "cpu")


@pytest.mark.parametrize("aliased", [False, True])
def test_buffers_written_in_place_are_left_as_they_were(device, aliased):
    x = torch.randn(100, device=device)
    y = x if aliased else torch.randn_like(x)
    before = y.clone()
    best = bridge.tune(
        bridge.kernel(SOURCE, "accumulate"),
        (x, y, 100),
        shapes={"threads": [32, 128]},
        launch=lambda threads: (128 // threads, threads),
        reference=lambda x, y: {"y": y.add_(x)},
        cold=True,
    )
    assert [candidate.rejected for candidate in best.candidates] == [None, None]
    assert torch.equal(y, before)


def test_the_winner_is_remembered_by_source_and_size_class(device, timed, store):
    assert not search(device).remembered
    assert json.loads(store.read_text())["version"] == 1
    timed.clear()
    again = search(device, n=110)
    assert (again.remembered, again.config, timed) == (True, {"ITEMS": 2, "threads": 64}, [])
    assert not search(device, n=200).remembered
    assert not search(device, items=(1,)).remembered
    assert not search(device, items=(1,), source=SOURCE + "\n").remembered
    assert not search(device, remember=False).remembered


def test_the_card_is_part_of_the_key(device, timed, monkeypatch):
    search(device)
    real = tuning.get_device
    monkeypatch.setattr(tuning, "get_device", lambda index: real(index)._replace(name="other"))
    assert not search(device).remembered


def test_a_remembered_winner_that_is_wrong_here_is_dropped(device, timed):
    assert search(device, n=100).config["ITEMS"] == 2
    best = search(device, n=101)
    assert (best.remembered, best.config["ITEMS"]) == (False, 1)


@pytest.mark.parametrize(
    "damage",
    [b'{"version": 1, "winn', b"\xff\x00", b"[]", b'{"version": 1, "winners": {"k": 3}}', b"{}"],
)
def test_a_damaged_file_warns_and_is_replaced(device, timed, store, damage):
    store.write_bytes(damage)
    with pytest.warns(UserWarning, match="damaged tuning file"):
        assert not search(device, items=(1,)).remembered
    assert search(device, items=(1,)).remembered


def remember_many(prefix):
    for index in range(20):
        winners.remember(f"{prefix}{index}", {"config": {}, "microseconds": 1.0})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_two_processes_share_the_file(store):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=remember_many, args=(prefix,)) for prefix in "ab"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(json.loads(store.read_text())["winners"]) == 40


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"items": (3,)}, "no twice passed"),
        ({"items": ()}, "needs a list"),
        ({"items": "12"}, "needs a list"),
        ({"defines": {"ITEM": [1]}}, "never uses the define ITEM"),
        ({"source": SOURCE.replace("#ifndef ITEMS", "#if 1")}, "under #ifndef ITEMS"),
        ({"defines": None, "shapes": None}, "nothing to search"),
        ({"launch": lambda size: (1, 1)}, "launch asks for 'size'"),
        ({"launch": lambda n: (n, 1)}, "does not take"),
        ({"launch": lambda threads: threads}, r"returns \(grid, block\)"),
        ({"reference": lambda x: (x, x)}, "writes y, but the reference returned 2"),
    ],
)
def test_a_bad_search_is_refused(device, store, changes, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        search(device, **changes)
    assert not store.exists()


def test_cpu_tensors_need_the_emulator():
    with pytest.raises((RuntimeError, ValueError), match="GPU"):
        search("cpu")
