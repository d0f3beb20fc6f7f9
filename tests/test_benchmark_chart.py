import pytest

from benchmarks import chart
from benchmarks.harness import EVERY_MODE


def compiled(time):
    return {mode: {"compile ms": time} for mode in EVERY_MODE}


def test_blocks_are_drawn_from_the_slowest_to_the_fastest():
    cases = {
        "block 1": {"ours": {"ours ms": 2.0}, **compiled(3.0)},
        "block 2": {"ours": {"ours ms": 2.0}, **compiled(1.8)},
        "block 3": {"ours": {"error": "the worker process died"}, **compiled(1.0)},
        "block 6": {"ours": {"ours ms": 2.0}, "default": {"compile ms": 9.0}},  # Too few modes.
    }
    (axes,) = chart.draw(chart.panels({"blocks": {"card": "H100", "cases": cases}})).axes
    assert [bar.get_y() + bar.get_height() for bar in axes.patches] == pytest.approx([0.9, 1.5])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2", "1"]
    assert not chart.panels({"planar": {"card": "H100", "cases": {}}})
