import pytest

from benchmarks.chart import draw


def test_blocks_are_drawn_from_the_slowest_to_the_fastest():
    rows = {
        "block 1": {"over compile": 1.5, "accurate": True},
        "block 2": {"over compile": 0.9, "accurate": True},
        "block 3": {"error": "the worker process died"},
    }
    (axes,) = draw({"run": {"card": "H100"}, "sections": {"blocks": rows}}).axes
    assert [bar.get_y() + bar.get_height() for bar in axes.patches] == pytest.approx([0.9, 1.5])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2", "1"]
    with pytest.raises(ValueError, match="no conv blocks"):
        draw({"run": {"card": "H100"}, "sections": {"planar": {}}})
