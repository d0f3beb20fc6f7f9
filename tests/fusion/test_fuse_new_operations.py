"""The edits that docs/fusion.md gives for a new pointwise op are enough."""

import re
import shutil

from support import ROOT, run_python

SCRIPT = """
import contextlib, torch, bridge, models

class Block(torch.nn.Module):
    def forward(self, x):
        return (x * 2).deg2rad_(), torch.deg2rad(x).sum(1)

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(4, 5, device=device)
with bridge.emulate() if device == "cpu" else contextlib.nullcontext(), bridge.trace() as launches:
    bridge.check(models.fuse(Block(), strict=True), Block(), x, grad=True)
print(len(launches))
"""


def insert_before(path, marker, text):
    before, found, after = path.read_text().partition(marker)
    assert found
    path.write_text(f"{before}{text}\n{found}{after}")


def test_the_documented_edits_add_an_op(tmp_path):
    package = tmp_path / "cupy_kernels"
    shutil.copytree(ROOT / "cupy_kernels", package, ignore=shutil.ignore_patterns("__pycache__"))
    page = (ROOT / "docs" / "fusion.md").read_text()
    (pointwise,) = re.findall(r"```text\n(struct .*?)```", page, re.DOTALL)
    insert_before(package / "include" / "pointwise.cuh", "struct Abs ", pointwise)
    (row,) = re.findall(r'`("deg2rad": .*?)`', page)
    insert_before(package / "reductions" / "ir" / "pointwise.py", '"neg": ', f"{row},")
    assert int(run_python(SCRIPT, cwd=tmp_path)) > 0
