"""Install the package from a wheel or a URL, and run the demo outside the checkout.

It runs in an empty project, and again in one that has a ``models/`` of its own.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The development install must not stand in for a file that the package lacks.
DEMO = """
import runpy, sys
runpy.run_module("examples.demo", run_name="__main__")
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("bridge", "cupy_kernels", "cupy_models"):
        assert module.__file__.startswith(sys.argv[1]), module
"""


def main(requirement):
    with tempfile.TemporaryDirectory() as folder:
        site, project = Path(folder, "site"), Path(folder, "project")
        install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", site, requirement]
        subprocess.run([sys.executable, *install], check=True)
        shutil.copytree(Path(__file__).parent.parent / "examples", project / "examples")

        def demo():
            environment = {**os.environ, "PYTHONPATH": str(site)}
            command = [sys.executable, "-c", DEMO, site]
            subprocess.run(command, cwd=project, env=environment, check=True)

        demo()
        (project / "models").mkdir()
        (project / "models" / "__init__.py").touch()
        demo()


if __name__ == "__main__":
    main(*sys.argv[1:])
