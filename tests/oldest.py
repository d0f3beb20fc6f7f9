"""Run tests on the oldest release of each package that pyproject.toml admits.

They go into a new environment, which borrows torch and the test tools from this one.
"""

import os
import site
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent

# CuPy and NumPy, IPython, matplotlib, tqdm and filelock, and NVRTC for Colab's T4.
TESTS = [
    "tests/workbench/test_doctor.py::test_this_machine_is_healthy",
    "tests/workbench/test_magics.py",
    "tests/workbench/test_bench.py::test_a_sweep_prints_and_plots",
    "tests/workbench/test_tune.py::test_a_search_with_the_real_clock_shows_progress",
    "tests/cards/test_plans.py::test_every_kernel_compiles",
]


def pins(cuda_extra):
    """The lower bounds, as exact versions. torch stays: its old builds take gigabytes."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"]
    for extra in (cuda_extra, "ipython", "plot"):
        lines += project["optional-dependencies"][extra]
    for requirement in map(Requirement, lines):
        (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        if requirement.name != "torch":
            yield f"{requirement.name}{extras}=={bound}"


def main(arguments):
    wanted = list(pins("cu13" if any(distributions(name="cupy-cuda13x")) else "cu12"))
    print("With", *wanted, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        python = Path(folder, "bin", "python")
        (packages,) = Path(folder).glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        quiet = ["--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([python, "-m", "pip", "install", *quiet, *wanted], check=True)
        command = [python, "-m", "pytest", *(arguments or TESTS)]
        return subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": ROOT}).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
