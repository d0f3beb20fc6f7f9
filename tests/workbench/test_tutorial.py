"""The tutorial notebook runs in a real Jupyter kernel."""

import os
import re

import pytest
import torch
from support import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

# What only a Jupyter kernel can show, run after the tutorial's own cells.
EXTRA_CELLS = [
    '%%cuda --quiet\n__global__ void speak(int n) { printf("device says %d\\n", n); }',
    "speak(1, 1, (42,))",
    "%%cuda\n__global__ void speak() { oops; }",
]


def shown(cell, kind="text/plain"):
    return "".join(out.get("text") or out.get("data", {}).get(kind, "") for out in cell.outputs)


@pytest.mark.long
def test_the_tutorial(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "softmax_tutorial.ipynb", as_version=4)
    extras = [nbformat.v4.new_code_cell(source) for source in EXTRA_CELLS]
    _, printing, broken = extras
    broken.metadata.tags = ["raises-exception"]
    notebook.cells += extras
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "IPYTHONDIR": str(tmp_path)}
    nbclient.NotebookClient(notebook, timeout=300).execute(env=environment, cwd=tmp_path)

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    text = "\n".join(map(shown, cells))
    assert text.count("check passed") == 4
    assert "disagree on NaN or infinity" in text
    assert re.search(r"softmax<float>: BLOCK=\d+ PACK=\d CAPACITY=1024", text)
    assert "<table>" in "".join(shown(cell, "text/html") for cell in cells)
    if torch.cuda.is_available():
        assert "of copy" in text
        assert any("image/png" in out.get("data", {}) for cell in cells for out in cell.outputs)

    assert shown(printing) == "device says 42\n"
    assert broken.outputs[0].traceback[0].startswith("cell, line 2: error")
