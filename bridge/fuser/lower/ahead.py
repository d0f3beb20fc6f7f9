"""Looks at what follows a node, for lowerings that pay only if a chain comes next."""

from torch import fx

from ..calls import pure_name, written_by
from .table import Kind, lowering_of

# torch takes these views of a stored tensor, so a chain ends at them.
_PARTS = frozenset(
    {"expand", "expand_as", "broadcast_to", "narrow", "select", "chunk", "split", "unbind"}
    | {"getitem"}
)
_READ_STORED = frozenset({"cumsum", "joined_cumsum", "cumprod", "glu", "nll_loss"})


def feeds_chain(node: fx.Node) -> bool:
    """Whether chains are likely to do all the reading of the node's value."""
    readers = [user for user in node.users if not user.meta.get("static")]
    return bool(readers) and all(map(_reads_in_chain, readers))


def _reads_in_chain(user: fx.Node) -> bool:
    lowering = lowering_of(user)
    if lowering is None or (written_by(user) is not None and not user.meta.get("unobserved")):
        return False
    if lowering.kind in (Kind.VIEW, Kind.DROPOUT):
        return pure_name(user) not in _PARTS and feeds_chain(user)
    return lowering.kind is Kind.FUSED and pure_name(user) not in _READ_STORED
