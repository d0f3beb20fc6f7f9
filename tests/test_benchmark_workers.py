"""The benchmark's scheduler, on a section that needs no GPU."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from benchmarks import workers
from benchmarks.harness import SMALL_CALL
from benchmarks.jobs import plan

SECTION = """
import os, time
from pathlib import Path

from benchmarks.harness import SMALL_CALL, Case, running_clock

HERE = Path(__file__).parent

def busy():
    began = time.perf_counter() - running_clock()
    while not (HERE / "timed").exists():
        with open(HERE / "ticks", "a") as ticks:
            ticks.write(".")
        time.sleep(0.005)
    return lambda: {"was stopped": time.perf_counter() - running_clock() > began + 0.3}

def watching():
    while not (HERE / "ticks").exists():
        time.sleep(0.005)

    def measure():
        time.sleep(0.2)
        before = (HERE / "ticks").read_text()
        time.sleep(0.2)
        alone = (HERE / "ticks").read_text() == before
        (HERE / "timed").touch()
        return {"alone": alone}

    return measure

def crowded():
    turns = []

    def measure():
        turns.append(None)
        if len(turns) == 1:
            raise RuntimeError("CUDA out of memory")
        return {"turns": len(turns)}

    return measure

def peer(compiler):
    from torch._functorch import config

    # With CUDA graphs, the backward pass must compile only after the forward pass has run.
    if config.force_non_lazy_backward_lowering == compiler.has_graphs:
        return lambda: {}
    assert compiler.mode == "default"
    return lambda: {"compile ms": 1.0}

CASES = {
    "busy": Case(busy),
    "watching": Case(watching),
    "dies": Case(lambda: lambda: os._exit(1)),
    "crowded": Case(crowded, peer, SMALL_CALL),
    "endless": Case(lambda: time.sleep(1000), seconds=0),
}
"""

DRIVER = """
import time
import benchmarks
benchmarks.__path__.append({folder!r})
from benchmarks import jobs, workers

if __name__ == "__main__":
    *planned, endless = jobs.plan(["toy"], ["default", "reduce-overhead"])
    rows = {{str(job)[5:]: row for job, row in workers.run_jobs(planned, workers=2)}}
    assert rows["watching"] == {{"alone": True}} and rows["busy"] == {{"was stopped": True}}, rows
    assert "died" in rows["dies"]["error"] and rows["crowded"] == {{"turns": 2}}, rows
    assert rows["crowded, default"] == {{"compile ms": 1.0}}, rows
    assert "AssertionError" in rows["crowded, reduce-overhead"]["error"], rows
    assert not list(workers.run_jobs([endless], 1, deadline=time.monotonic() + 0.3))
"""


def test_cases_are_timed_alone_and_outlive_each_others_failures(tmp_path):
    (tmp_path / "toy.py").write_text(SECTION)
    root = str(Path(__file__).parent.parent)
    driver = tmp_path / "driver.py"
    prelude = f"import sys; sys.path.insert(0, {root!r})"
    driver.write_text(prelude + DRIVER.format(folder=str(tmp_path)))
    done = subprocess.run([sys.executable, driver], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr


def test_nothing_is_timed_while_other_work_keeps_the_gpu_busy(monkeypatch):
    monkeypatch.setattr(workers, "_BETWEEN_TURNS", 0)
    monkeypatch.setattr(workers, "_gpu_becomes_idle", Mock(side_effect=[False, False, True]))
    pipe, measure = Mock(), Mock(return_value=7)
    assert workers._in_turn(pipe, measure) == 7
    assert [call.args[0] for call in pipe.send.call_args_list] == ["ready", "done"] * 3

    monkeypatch.setattr(workers, "_gpu_becomes_idle", lambda: False)
    with pytest.raises(RuntimeError, match="kept the GPU busy"):
        workers._in_turn(pipe, measure)
    measure.assert_called_once()


def test_kernels_are_tuned_without_graphs_before_the_mode_with_graphs_needs_them():
    sides = [job.side for job in plan(["zoo"], SMALL_CALL)]
    repeated = sides.index("max-autotune")
    assert sides[0] == "max-autotune-no-cudagraphs"
    assert set(sides[repeated:]) == {"max-autotune"}
