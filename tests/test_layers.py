"""What the packages may import, and what importing them may do."""

import ast
import importlib.util
import sys

import pytest
from support import ROOT, run_python

from cupy_kernels.runtime import installation

FORBIDDEN = {
    "cupy_kernels": {"torch", "bridge", "models", "cupy_models"},
    "bridge": {"models", "cupy_models"},
    "models": {"models", "cupy_models", "cupy_kernels"},
}
# The folders of bridge, each of which may import only those before it. "" is the top level.
BRIDGE_LAYERS = ("", "op", "ops", "fuser", "inline", "workbench")


def absolute_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for path in files:
        assert not FORBIDDEN[package] & set(absolute_imports(path)), path


def bridge_layers_imported(path):
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            module = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            base = module and importlib.util.resolve_name(module, ".".join(package))
            for alias in node.names:
                top, folder, *_ = [*f"{base}.{alias.name}".strip(".").split("."), ""]
                if top == "bridge" and folder in BRIDGE_LAYERS:
                    yield BRIDGE_LAYERS.index(folder)


def test_the_folders_of_bridge_import_one_way_and_only_people_use_the_workbench():
    front = {ROOT / "bridge" / "__init__.py", ROOT / "bridge" / "__main__.py"}
    for path in {*(ROOT / "bridge").rglob("*.py"), *(ROOT / "models").rglob("*.py")} - front:
        top, folder, *_ = [*path.relative_to(ROOT).parent.parts, ""]
        own = BRIDGE_LAYERS.index(folder if top == "bridge" else "fuser")
        assert max(bridge_layers_imported(path), default=0) <= own, path
    assert max(bridge_layers_imported(ROOT / "bridge" / "__main__.py")) == len(BRIDGE_LAYERS) - 1


def test_models_holds_no_cuda_source():
    for path in (ROOT / "models").rglob("*"):
        assert path.suffix not in (".cu", ".cuh")
        assert path.suffix != ".py" or "__global__" not in path.read_text(), path


def test_importing_starts_no_cuda_and_the_cpu_needs_no_cupy():
    printed = run_python("""
        import sys, torch, bridge, models
        print(models.PlanarFlow(2, 3)(torch.ones(5, 2))[1].shape)
        optional = {"cupy", "IPython", "matplotlib", "zuko", "nflows", "glasflow", "normflows"}
        print(torch.cuda.is_initialized(), optional & set(sys.modules))
        sys.modules["cupy"] = None
        try:
            with bridge.emulate():
                bridge.kernel("__global__ void never_cached() {} // %d" % id(sys), "never_cached")
        except ImportError as error:
            print(error)
    """)
    assert printed.startswith("torch.Size([5])\nFalse set()\nCuPy is not installed")
    assert "pip install cupy-cuda1" in printed


@pytest.mark.parametrize(
    "wheels, torch_major, message",
    [
        (
            ["cupy-cuda12x"],
            99,
            "torch for CUDA 99.*uninstall -y cupy-cuda12x && pip install cupy-cuda99x",
        ),
        (["cupy-cuda12x", "cupy-cuda13x"], 13, "both installed.*pip install cupy-cuda13x"),
    ],
)
def test_a_mismatched_cupy_names_the_fix(monkeypatch, wheels, torch_major, message):
    monkeypatch.setattr(installation, "installed_wheels", lambda: wheels)
    monkeypatch.setattr(installation, "_required_major", torch_major)
    with pytest.raises(ImportError, match=f"(?s){message}"):
        installation.load_cupy.__wrapped__()


def test_our_models_beside_a_projects_own(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "__init__.py").write_text("OWNER = 'the user'")
    code = """
        import pickle, torch, models, cupy_models
        from cupy_models.functional import planar_flow
        flow = pickle.loads(pickle.dumps(cupy_models.PlanarFlow(2, 3)))
        print(models.OWNER, flow(torch.ones(5, 2))[1].shape)
    """
    assert run_python(code, cwd=tmp_path) == "the user torch.Size([5])\n"


def test_both_names_are_one_package_where_nothing_shadows_it():
    import cupy_models
    import models

    assert cupy_models is models
    assert sys.modules["cupy_models.flows.planar"] is models.flows.planar


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_the_planar_kernel_runs_without_torch(library):
    printed = run_python(f"""
        import sys
        sys.modules["torch"] = None
        import {library} as xp
        from cupy_kernels.flows.planar import Stack, forward_pass
        from cupy_kernels.runtime.device import get_device

        device = get_device({0 if library == "cupy" else -1})
        plan = forward_pass(Stack(2, 1, "float32", "float32", False, device))
        values = [[0.5, -1]], [1, 2], [0.3, -0.4], [0.1], [0, 0], [0]
        z, w, u, b, y, log_det = (xp.array(value, "float32") for value in values)
        args = (z, w, u, b, None, y, log_det, None, 1, 1e-8)
        plan.kernel(plan.grid(1), plan.block, args, plan.shared_mem)
        print("%.5f %.5f %.5f" % (*y.tolist(), *log_det.tolist()))
    """)
    assert printed == "0.23898 -0.63668 -0.12068\n"
