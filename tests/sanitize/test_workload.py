"""``make sanitize`` cannot pass by running too little, or by overlooking a report."""

import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

import bridge
from bridge.ops import reduction
from cupy_kernels.reductions.ir.nodes import REDUCERS
from cupy_kernels.reductions.ir.pointwise import POINTWISE
from cupy_kernels.runtime.device import Device
from cupy_kernels.runtime.signature import kernel_names
from cupy_kernels.runtime.source import PACKAGE
from tests.dry_run import dry_run
from tests.sanitize import chain_cases, conv_cases, flow_cases
from tests.sanitize.verdict import FINISHED, TOOLS, found_planted, is_clean


def planned_kernels(cases):
    clusters = mock.patch.object(Device, "has_clusters", True)
    with bridge.emulate(card="H100"), clusters, dry_run() as planned:
        for case in cases.values():
            case("cpu")
    reduction._executor.cache_clear()  # The emulator could not run these plans.
    return {launch.kernel for launch in planned}


@pytest.fixture(scope="module")
def kernels():
    return planned_kernels(flow_cases.CASES | chain_cases.CASES | conv_cases.CASES)


@pytest.fixture(scope="module")
def written(kernels):
    return {kernel for kernel in kernels if not kernel.name.startswith("chain_")}


@pytest.fixture(scope="module")
def generated(kernels, written):
    return kernels - written


def test_every_kernel_and_header_is_reached(written, generated):
    files = [path for path in PACKAGE.rglob("*.cu*") if path.parent.name != "runtime"]
    shipped = {(str(path), name) for path in files for name in kernel_names(path.read_text())}
    reached = {(kernel.source.name, kernel.name.partition("<")[0]) for kernel in written}
    assert shipped == reached
    one_per_source = {kernel.source.name: kernel for kernel in written}.values()
    by_includes = {str(re.findall("#include.*", k.source.text)): k for k in generated}.values()
    included = {name for k in (*one_per_source, *by_includes) for name in k.program.files}
    assert set(map(str, files)) - included == set()


def test_every_compile_time_switch_takes_several_values(written):
    values = defaultdict(set)
    for kernel in written:
        for name, value in kernel.defines.items():
            values[Path(kernel.source.name).name, name].add(value)
    fixed = {("sylvester_fold.cu", name) for name in ("LANES", "PACK", "BLOCK", "BATCH_AXES")}
    assert {switch for switch, seen in values.items() if len(seen) == 1} == fixed


SKELETONS = [
    *(f" chain_{kind}_" for kind in ("map", "resident", "sweep", "partial")),
    *(f"Sweep<{along}>" for along in "XY"),
    *(rf"= Reduction<\S+ {along}>" for along in "XY"),
    *(f"read<.*{access}>" for access in ("PACKED", "REPEATED", "SCATTERED")),
    *(f"write<.*{access}>" for access in ("PACKED", "SCATTERED")),
    *(f"{way}_transposed<.*, {run}>" for way in ("read", "write") for run in (1, 2)),
    *(f"merge_cluster<{blocks}>" for blocks in (4, 8)),
    *(rf"// axis.*\n( +Slide<.*\n){{{rank}}}(?! +Slide)" for rank in (1, 2, 3)),
    *(f" STRIPS = true, WHOLE_STRIPS = {whole}" for whole in ("true", "false")),
    *("MaxPool<", "AvgPool<", "Unpool<", r"\.winner", "position<", "Jump<"),
    *("take_states", "count_launch", "OVERLAP = 8", "OVERLAP = 16", "REUSES_SHARED = true"),
    *("Index = long long", "Real = double", "__half", "__nv_bfloat16"),
    r"(?s)^// [^\n]*mish'.*write<[^\n]*, in_x,",  # A gradient over its input.
    *(f"reducer::{reducer.struct}," for reducer in REDUCERS.values()),
    *(f"map<op::{row.struct}>" for row in POINTWISE.values()),
]


def test_every_path_of_the_skeletons_is_reached(generated):
    texts = [kernel.source.text for kernel in generated]
    assert [path for path in SKELETONS if not any(re.search(path, text) for text in texts)] == []


def output(*lines):
    return "\n".join(["========= COMPUTE-SANITIZER", *lines])


NO_ERRORS = "========= ERROR SUMMARY: 0 errors"
RACES = "========= RACECHECK SUMMARY: {0} hazards displayed (0 errors, {0} warnings)"


def test_only_a_finished_and_silent_run_is_clean():
    assert is_clean(0, output(FINISHED, NO_ERRORS))
    assert is_clean(0, output(FINISHED, RACES.format(0)))
    assert not is_clean(0, output(FINISHED, RACES.format(2)))
    assert not is_clean(1, output(FINISHED, NO_ERRORS))
    assert not is_clean(0, output(NO_ERRORS))
    assert not is_clean(0, FINISHED)
    assert not is_clean(0, output("========= Warning: Device not supported", FINISHED, NO_ERRORS))


def test_a_planted_fault_must_be_named():
    report = [TOOLS["memcheck"], "at planted_memcheck", "========= ERROR SUMMARY: 1 error"]
    assert found_planted("memcheck", 1, output(*report))
    assert not found_planted("memcheck", 0, output(*report))
    assert not found_planted("initcheck", 1, output(*report))
    assert not found_planted("memcheck", 1, output("Traceback: planted_memcheck", NO_ERRORS))
