"""Install the package from a wheel or a URL, and run the demo outside the checkout.

The package must hold every source file. The demo runs in an empty project, and again in one that
has a ``models/`` of its own and no flow library.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The development install must not stand in for a file that the package lacks.
DEMO = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
runpy.run_module("examples.demo", run_name="__main__")
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("bridge", "cupy_kernels", "cupy_models"):
        assert module.__file__.startswith(sys.argv[1]), module
"""


def missing_files(site):
    """Also the kernels and headers that the demo never opens."""
    listing = ["git", "ls-files", "bridge", "cupy_kernels", "models", "cupy_models.py"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    return [name for name in names if not (site / name).is_file()]


def main(requirement):
    with tempfile.TemporaryDirectory() as folder:
        site, project = Path(folder, "site"), Path(folder, "project")
        install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", site, requirement]
        subprocess.run([sys.executable, *install], check=True)
        if (ROOT / ".git").exists() and (missing := missing_files(site)):
            sys.exit(f"the package lacks {', '.join(missing)}")
        shutil.copytree(ROOT / "examples", project / "examples")

        def demo(*absent):
            environment = {**os.environ, "PYTHONPATH": str(site)}
            command = [sys.executable, "-c", DEMO, site, *absent]
            subprocess.run(command, cwd=project, env=environment, check=True)

        demo()
        (project / "models").mkdir()
        (project / "models" / "__init__.py").touch()
        demo("zuko")


if __name__ == "__main__":
    main(*sys.argv[1:])
