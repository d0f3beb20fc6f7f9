"""The papers' formulas, which the benchmark times, against the stable ones that we ship."""

import pytest
import torch

from benchmarks import stack_formulas
from models.functional import planar_flow, radial_flow, sylvester_flow

SYLVESTER = [(7, 4), (3, 4, 4), (3, 4, 4), (3, 4)]


@pytest.mark.parametrize(
    ("ours", "peer", "shapes"),
    [
        (radial_flow, stack_formulas.radial, [(7, 4), (3, 4), (3,), (3,)]),
        (radial_flow, stack_formulas.radial, [(7, 4), (7, 3, 4), (7, 3), (7, 3)]),
        (planar_flow, stack_formulas.planar, [(7, 4), (3, 4), (3, 4), (3,)]),
        (planar_flow, stack_formulas.planar, [(7, 4), (7, 3, 4), (7, 3, 4), (7, 3)]),
        (sylvester_flow, stack_formulas.sylvester, SYLVESTER),
        (sylvester_flow, stack_formulas.sylvester, [*SYLVESTER, (3, 2, 4)]),
    ],
)
def test_the_peer_computes_the_same_function(ours, peer, shapes):
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    torch.testing.assert_close(ours(*tensors), peer(*tensors))
