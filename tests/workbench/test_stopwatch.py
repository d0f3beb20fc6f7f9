"""The figure that `bench` quotes, on a simulated clock and GPU whose true pace is known."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from bridge import autotune
from bridge.workbench import stopwatch


class Machine:
    """A host, and one stream that runs its launches in order."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.calls = 0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def call(self, host, device, waits=False):
        self.calls += 1
        self.now += host
        self.launch(device)
        if waits:
            self.synchronize()


class Event:
    def __init__(self, machine):
        self.machine, self.synchronize = machine, machine.synchronize

    def record(self, stream=None):
        self.at = max(self.machine.busy_until, self.machine.now)

    def elapsed_time(self, end):
        return 1e3 * (end.at - self.at)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(stopwatch, "streams_entered", lambda: nullcontext(()))
    monkeypatch.setattr(autotune, "spin", machine.launch)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: Event(machine))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", machine.synchronize)
    return machine


@pytest.mark.parametrize("device", [5e-6, 2e-4, 1.3e-3, 4e-3, 0.05])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.79, 0.81, 1, 1.5, 10, 100])
def test_calls_in_a_loop_go_at_the_pace_of_the_slower_side(machine, device, share):
    timing = stopwatch.measure(lambda: machine.call(share * device, device), seconds=0.03)
    pace = pytest.approx(1e6 * max(share, 1) * device, rel=0.04)
    assert timing.median == pace
    assert timing.wall == pace


def test_a_call_that_waits_for_the_gpu_takes_both_times(machine):
    timing = stopwatch.measure(lambda: machine.call(3e-3, 4e-3, waits=True), seconds=0.03)
    assert timing.median == pytest.approx(7000)


@pytest.mark.parametrize(("host", "device"), [(1e-4, 1.0), (1.0, 1e-4)])
def test_a_slow_call_with_nothing_to_overlap_is_made_few_times(machine, host, device):
    stopwatch.measure(lambda: machine.call(host, device), seconds=0.03)
    assert machine.calls <= 7
