"""The benchmark's scheduler, on a section that needs no GPU."""

import subprocess
import sys
from pathlib import Path

SECTION = """
import os, time
from pathlib import Path

HERE = Path(__file__).parent

def busy():
    while not (HERE / "timed").exists():
        with open(HERE / "ticks", "a") as ticks:
            ticks.write(".")
        time.sleep(0.005)
    return lambda: {"done": True}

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

CASES = {
    "busy": busy,
    "watching": watching,
    "raises": lambda: 1 / 0,
    "dies": lambda: lambda: os._exit(1),
    "crowded": crowded,
}
"""

DRIVER = """
import benchmarks
benchmarks.__path__.append({folder!r})
from benchmarks import toy, workers

if __name__ == "__main__":
    jobs = [("toy", name) for name in toy.CASES]
    rows = {{name: row for (_, name), row in workers.run_jobs(jobs, workers=2)}}
    assert rows["watching"] == {{"alone": True}} and rows["busy"] == {{"done": True}}, rows
    assert "ZeroDivisionError" in rows["raises"]["error"] and "died" in rows["dies"]["error"], rows
    assert rows["crowded"] == {{"turns": 2}}, rows
"""


def test_cases_are_timed_alone_and_outlive_each_others_failures(tmp_path):
    (tmp_path / "toy.py").write_text(SECTION)
    root = str(Path(__file__).parent.parent)
    driver = tmp_path / "driver.py"
    prelude = f"import sys; sys.path.insert(0, {root!r})"
    driver.write_text(prelude + DRIVER.format(folder=str(tmp_path)))
    done = subprocess.run([sys.executable, driver], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
