import pytest

from bridge.ops import flow_stage


@pytest.fixture
def built(monkeypatch):
    """Gains an item for each run of layers that is prepared for the kernel."""
    made, original = [], flow_stage.WholeFlow

    class Counted(original):
        def __init__(self, *args):
            made.append(args)
            super().__init__(*args)

    monkeypatch.setattr(flow_stage, "WholeFlow", Counted)
    return made
