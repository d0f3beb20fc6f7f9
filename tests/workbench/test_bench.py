"""bridge.bench: its reports anywhere, and on a GPU what it calls and what it notices."""

import time

import pytest
import torch

import bridge
from bridge.workbench.side_streams import leaves_behind
from bridge.workbench.stopwatch import Timing
from bridge.workbench.timings import Sweep, Timings


def timings(scale=1.0):
    ours = Timing(10.0 * scale, 0.02, 11.0, 4.0, 10.0, False, 0.9)
    stray = Timing(2500.0 * scale, 0.1, 2500.0, 8.0, 1.0, True)
    return Timings({"ours": ours, "<stray>": stray}, "Some card")


def test_the_table_and_its_html():
    lines = repr(timings()).splitlines()
    assert lines[0] == "Some card, time per call"
    assert " ".join(lines[2].split()) == "ours 10.0 µs 2.0% 4.0 µs 10.0 µs 90% 1.00x"
    assert " ".join(lines[3].split()) == "<stray> 2.50 ms 10.0% 8.0 µs ? 250.00x"
    assert "<stray> leaves work on another stream" in lines[4]
    assert "<td>&lt;stray&gt;</td><td>2.50 ms</td>" in timings()._repr_html_()


def test_a_sweep_prints_and_plots():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    sweep = Sweep({64: timings(), 256: timings(4)})
    assert "40.0 µs (90% of copy)" in repr(sweep)
    assert "<td>256</td>" in sweep._repr_html_()
    line = sweep.plot(axes=figure.subplots()).lines[0]
    assert (line.get_label(), line.get_xydata().tolist()) == ("ours", [[64, 10], [256, 40]])
    with pytest.raises(ValueError, match="cannot plot 'speed'"):
        sweep.plot("speed")


def test_timing_says_that_it_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        bridge.bench(torch.relu, torch.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bridge.bench({}), "no candidates"),
        (lambda: bridge.bench({"ours": torch.ones(1)}), "'ours' is a Tensor"),
        (lambda: bridge.bench(torch.relu, torch.exp, torch.ones(1)), "in a list or a dict"),
        (lambda: bridge.bench(torch.relu, warmup=0), "warmup"),
        (lambda: bridge.bench(torch.relu, 3, sizes=[1]), "makes the inputs"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("cold", [False, True])
def test_every_candidate_is_measured(cold):
    x = torch.randn(1 << 16, device="cuda")
    state = torch.cuda.get_rng_state()
    result = bridge.bench([torch.relu, torch.exp], x, cold=cold, seconds=0.005)
    assert list(result) == ["relu", "exp"]
    assert result.card == torch.cuda.get_device_name()
    for timing in result.values():
        assert min(timing.median, timing.host, timing.device, timing.bandwidth) > 0
    assert torch.equal(torch.cuda.get_rng_state(), state)
    with pytest.raises(ValueError, match="on the CPU"):
        bridge.bench(torch.relu, x.cpu())


@pytest.mark.gpu
def test_a_sweep_makes_inputs_for_each_size():
    seen = set()
    sweep = bridge.bench(
        {"look": lambda x: seen.add(len(x))},
        lambda size: torch.ones(size, device="cuda"),
        sizes=[4, 8],
        seconds=0.005,
    )
    assert seen == set(sweep) == {4, 8}


@pytest.mark.gpu
def test_work_left_on_another_stream_is_noticed():
    side, x = torch.cuda.Stream(), torch.zeros(8, device="cuda")

    def work(joined):
        with torch.cuda.stream(side):
            x.add_(1)
        if joined:
            torch.cuda.current_stream().wait_stream(side)

    result = bridge.bench(
        {"left": lambda: work(False), "joined": lambda: work(True)}, seconds=0.005
    )
    assert result["left"].other_stream
    assert result["left"].median == pytest.approx(result["left"].wall)
    assert not result["joined"].other_stream


@pytest.mark.gpu
@pytest.mark.parametrize("joined", [False, True])
def test_a_stalled_host_does_not_hide_or_invent_such_work(joined):
    side, x = torch.cuda.Stream(), torch.zeros(8, device="cuda")

    def work():
        time.sleep(0.05)
        with torch.cuda.stream(side):
            x.add_(1)
        if joined:
            torch.cuda.current_stream().wait_stream(side)

    work()
    assert leaves_behind(work, side, seconds=1e-5) != joined
