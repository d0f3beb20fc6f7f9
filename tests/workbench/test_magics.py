"""The IPython extension, in a real shell."""

import re
import sys
from typing import NamedTuple

import pytest
import torch

import bridge
import models
from cupy_kernels.runtime.source import overridden

interactiveshell = pytest.importorskip("IPython.core.interactiveshell")

FILL = """\
__global__ void fill(float* out) {
  out[threadIdx.x] = VALUE;
}
"""


class Outcome(NamedTuple):
    ok: bool
    text: str
    value: object


class Session:
    def __init__(self, shell, capsys):
        self.shell, self.capsys, self.names = shell, capsys, shell.user_ns

    def attempt(self, cell):
        result = self.shell.run_cell(cell)
        captured = self.capsys.readouterr()
        return Outcome(result.success, captured.out + captured.err, result.result)

    def run(self, cell):
        outcome = self.attempt(cell)
        assert outcome.ok, outcome.text
        return outcome

    def fails(self, cell):
        outcome = self.attempt(cell)
        assert not outcome.ok
        return outcome.text

    def filled(self, kernel="fill"):
        return self.run(f"{kernel}(1, 4, (out,))\nout[0].item()").value

    def edit(self, target):
        self.run(f"%cuda_edit {target}")
        return self.shell.rl_next_input


@pytest.fixture
def session(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    config = pytest.importorskip("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    # A shell makes its own namespace `__main__`, which later spawned processes would trip over.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = interactiveshell.InteractiveShell.instance(config=config, colors="nocolor")
    session = Session(shell, capsys)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shell.push({"torch": torch, "bridge": bridge, "out": torch.zeros(4, device=device)})
    session.device = device
    assert ("in the emulator" in session.run("%load_ext bridge").text) == (device == "cpu")
    yield session
    session.run("%cuda_revert")
    session.run("%unload_ext bridge")
    shell.user_ns.clear()
    interactiveshell.InteractiveShell.clear_instance()
    assert not bridge.modes.observers
    assert not bridge.modes.state.emulating


def test_a_cell_binds_each_kernel(session):
    session.run("seven = 7")
    text = session.run(
        "%%cuda -D VALUE={seven} -DFLAG --use_fast_math\n"
        '#include "warp.cuh"\n' + FILL + "namespace inner {\n"
        "__global__ void count(float* out) { *out = FLAG + ck::WARP; }\n}\n"
        "#if 0\n__global__ void absent() {}\n#endif\n"
        "// __global__ void commented() {}\n"
    ).text
    assert re.search(r"fill\(float\* out\)\n  sm_\d+: \d+ registers", text)
    assert (session.filled(), session.filled("count")) == (7, 33)
    assert session.names["fill"].options == ("--use_fast_math",)
    assert not {"absent", "commented"} & session.names.keys()
    assert "argument 'out'" in session.fails("fill(1, 4, (out.double(),))")


def test_an_error_shows_the_line_and_keeps_the_last_good_kernel(session):
    session.run("%%cuda -DVALUE=1\n" + FILL)
    good = session.names["fill"]
    message, line, caret = session.fails("%%cuda\n" + FILL).strip().splitlines()
    assert message == 'cell, line 3: error: identifier "VALUE" is undefined'
    assert caret.index("^") == line.index("VALUE")

    too_large = "__global__ void fill(float* x) { __shared__ volatile float s[99999]; *x = s[1]; }"
    assert "too much shared data" in session.fails("%%cuda\n" + too_large)
    assert "line 2: error" in session.fails("%%cuda\nint broken = ;")
    assert session.names["fill"] is good
    assert session.filled() == 1


def test_warnings_are_shown_once(session):
    cell = "%%cuda --quiet\n__global__ void a() { int unused; }\n__global__ void b() {}"
    text = session.run(cell).text
    assert text.startswith("cell, line 2: warning")
    assert text.count("never referenced") == 1
    assert "registers" not in text


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%cuda fast\n" + FILL, "'fast' is not an option"),
        ("%%cuda -D\n" + FILL, "expected one argument"),
        ("%%cuda -D1x=2\n" + FILL, "not a C identifier"),
        ("%%cuda --no-such-flag\n" + FILL, "no-such-flag"),
        ("%%cuda\n__device__ int f() { return 1; }", "no __global__ function"),
        ("%%cuda --replace nothing.cu\n" + FILL, "no file or generated kernel"),
        ("%cuda_edit nothing.cu", "there is no file nothing.cu"),
        ("%cuda_edit out + 1", "launched no kernel"),
        ("%cuda_revert warp.cuh", "is not replaced"),
        ("%cuda_debug maybe", "[on|off]"),
    ],
)
def test_misuse_is_explained_without_a_traceback(session, cell, message):
    text = session.fails(cell)
    assert message in text
    assert "Traceback" not in text


def test_templates(session):
    text = session.run(
        "%%cuda\n"
        "template <class T, int N = (2 > 1) + 2>\n"
        "__global__ void fill(T* out) { out[threadIdx.x] = float(N * sizeof(T)); }\n"
        "template <typename T, bool TWO> __global__ void pick(T* out) { *out = TWO ? 2 : 1; }"
    ).text
    assert "fill<float>(float* out)" in text
    assert "<kernel template pick<typename T, bool TWO>" in text
    assert (session.filled(), session.filled("pick[torch.float32, True]")) == (12, 2)
    assert "needs template arguments" in session.fails("pick(1, 1, (out,))")
    session.run("out = out.half()")
    assert session.filled() == 6

    odd = "template <class T> __global__ void odd(T* out) { *out %= 2; }"
    assert "--template" in session.fails("%%cuda\n" + odd)
    assert "odd<int>(int* out)" in session.run("%%cuda --template int\n" + odd).text


def test_printf_reaches_the_cell_and_costs_other_launches_nothing(session):
    watching = session.run("len(bridge.modes.observers)").value  # For other tests' kernels.
    session.run('%%cuda\n__global__ void speak(int n) { printf("%d of %d\\n", threadIdx.x, n); }')
    assert sorted(session.run("speak(1, 2, (9,))").text.splitlines()) == ["0 of 9", "1 of 9"]
    session.run("del speak; import gc; gc.collect()")
    assert session.run("len(bridge.modes.observers)").value <= watching


def test_an_overrun_in_the_emulator_names_its_line(session):
    session.run("%%cuda -DVALUE=1\n" + FILL)
    session.run("%cuda_emulate on")
    session.run("%cuda_debug on")
    text = session.fails("fill(1, 5, (torch.zeros(4),))")
    assert re.search(r"<cell-\w+>:3", text)
    assert session.filled() == 1


def test_tweak_a_shipped_kernel_and_revert(session):
    flow = models.PlanarFlow(4, 2).to(session.device).requires_grad_(False)
    z = torch.randn(5, 4, device=session.device)
    session.shell.push({"flow": flow, "z": z})
    original = session.run("flow(z)[0]").value
    assert session.edit("flow(z)").startswith("%%cuda --replace cupy_kernels/flows/planar")

    head, body = session.edit("pack.cuh").split("\n", 1)
    assert "T(values[i])" in body
    session.run(f"{head}\n{body.replace('T(values[i])', 'T(2 * values[i])')}")
    tweaked = session.run("flow(z)[0]").value
    assert not torch.equal(tweaked, original)
    assert session.edit("pack.cuh") == f"{head}\n{body.replace('T(values[i])', 'T(2 * values[i])')}"

    assert "cell, line 2: error" in session.fails(f"{head}\noops;\n{body}")
    assert torch.equal(session.run("flow(z)[0]").value, tweaked)
    session.run("%cuda_revert pack.cuh")
    assert torch.equal(session.run("flow(z)[0]").value, original)
    assert not overridden()


def test_tweak_a_generated_kernel_and_revert(session):
    session.shell.push({"fused": models.fuse(torch.nn.Sequential(torch.nn.Tanh()), strict=True)})
    x = session.run("x = torch.randn(3, 8, device=out.device); x").value
    cell = session.edit("fused(x)")
    assert "Tanh" in cell
    session.run(cell.replace("Tanh", "Sigmoid"))
    bridge.check(session.names["fused"], torch.sigmoid, x)
    session.run("%cuda_revert")
    bridge.check(session.names["fused"], torch.tanh, x)


def test_edited_files_take_effect(session, tmp_path):
    header, source = tmp_path / "value.cuh", tmp_path / "fill.cu"
    header.write_text("#define VALUE 1\n")
    source.write_text('#include "value.cuh"\n' + FILL)
    session.run(f"fill = bridge.kernel({str(source)!r}, 'fill')")
    header.write_text("#define VALUE 2\n")
    assert session.filled() == 2

    header.write_text("#define VALUE 30\n")
    assert session.run("pass").text == f"Reloaded {header}\n"
    assert session.run("pass").text == ""
    assert session.filled() == 30

    source.write_text(FILL)
    text = session.fails("fill(1, 4, (out,))")
    assert f"{source}(2): error" in text
    assert "Traceback" not in text
    source.write_text('#include "value.cuh"\n' + FILL)
    assert session.filled() == 30


def test_a_cell_of_device_functions_gives_ops(session):
    function = "template <class T> __device__ T cube(T x) { return K * BODY; }"
    cell = f"%%cuda --elementwise -D K=3\n{function}"
    assert "<elementwise cube(x)>" in session.run(cell.replace("BODY", "x * x * x")).text
    x = torch.full_like(session.names["out"], 2, requires_grad=True)
    assert torch.autograd.grad(session.names["cube"](x)[0], x)[0][0].item() == 36
    assert 'cell, line 2: error: identifier "BODY"' in session.fails(cell)
    assert "write %%cuda --elementwise" in session.fails(
        cell.replace(" --elementwise", " -DBODY=x")
    )


def test_a_pasted_program(session):
    host = "#include <stdio.h>\nint main() { fill<<<1, 4>>>(0); }"
    session.run(f"%%cuda -O3 -arch=sm_70\n{FILL.replace('VALUE', 'M_PI > 3')}{host}")
    assert session.filled() == 1
