"""The pointwise ops, one in each row."""

from typing import NamedTuple


class Pointwise(NamedTuple):
    """An op on single elements.

    Attributes:
        struct: in include/pointwise.cuh, with the value and the gradients.
        operands: their names, with spaces between.
        formula: the same value as an expression in torch, where `F` is `torch.nn.functional`.
        torch_names: the functions and methods that take just these operands. Those that take
            other arguments too have a lowering of their own.
        numbers: how many of the last operands torch takes only as Python numbers.
        source: the CUDA behind the struct, for an op that a user has defined.
    """

    struct: str
    operands: str
    formula: str
    torch_names: str = ""
    numbers: int = 0
    source: str = ""

    @property
    def arity(self) -> int:
        return len(self.operands.split())


POINTWISE = {
    "add": Pointwise("Add", "a b", "a + b"),
    "sub": Pointwise("Sub", "a b", "a - b"),
    "mul": Pointwise("Mul", "input other", "input * other", "mul multiply rmul"),
    "div": Pointwise("Div", "a b", "a / b"),
    "pow": Pointwise("Pow", "base exponent", "base**exponent"),
    "minimum": Pointwise("Minimum", "input other", "input.minimum(other)", "minimum"),
    "maximum": Pointwise("Maximum", "input other", "input.maximum(other)", "maximum"),
    "clamp_min": Pointwise("ClampMin", "input min", "input.clamp_min(min)", "clamp_min"),
    "clamp_max": Pointwise("ClampMax", "input max", "input.clamp_max(max)", "clamp_max"),
    "clamp": Pointwise("Clamp", "input min max", "input.clamp(min, max)"),
    "hardtanh": Pointwise("Hardtanh", "x low high", "F.hardtanh(x, low, high)", numbers=2),
    "neg": Pointwise("Neg", "input", "-input", "neg negative"),
    "abs": Pointwise("Abs", "input", "input.abs()", "abs absolute"),
    "exp": Pointwise("Exp", "input", "input.exp()", "exp"),
    "log": Pointwise("Log", "input", "input.log()", "log"),
    "sqrt": Pointwise("Sqrt", "input", "input.sqrt()", "sqrt"),
    "rsqrt": Pointwise("Rsqrt", "input", "input.rsqrt()", "rsqrt"),
    "reciprocal": Pointwise("Reciprocal", "input", "input.reciprocal()", "reciprocal"),
    "relu": Pointwise("Relu", "input", "input.relu()", "relu"),
    "leaky_relu": Pointwise("LeakyRelu", "x slope", "F.leaky_relu(x, slope)", numbers=1),
    "elu": Pointwise("Elu", "x alpha", "F.elu(x, alpha)", numbers=1),
    "gelu": Pointwise("Gelu", "x", "F.gelu(x)"),
    "gelu_tanh": Pointwise("GeluTanh", "x", "F.gelu(x, approximate='tanh')"),
    "silu": Pointwise("Silu", "input", "F.silu(input)", "silu"),
    "sigmoid": Pointwise("Sigmoid", "input", "input.sigmoid()", "sigmoid expit"),
    "tanh": Pointwise("Tanh", "input", "input.tanh()", "tanh"),
    "softplus": Pointwise("Softplus", "x beta limit", "F.softplus(x, beta, limit)", numbers=2),
    "mish": Pointwise("Mish", "input", "F.mish(input)", "mish"),
    "hardswish": Pointwise("Hardswish", "input", "F.hardswish(input)", "hardswish"),
    "hardsigmoid": Pointwise("Hardsigmoid", "input", "F.hardsigmoid(input)", "hardsigmoid"),
}

# Only gradients are made of these.
COMPARISONS = {
    "equal": Pointwise("Equal", "a b", "a == b"),
    "where_same": Pointwise(
        "WhereSame", "a b then other", "then.where((a == b) | (a.isnan() & b.isnan()), other)"
    ),
}

# Users' own, from defined.py.
DEFINED: dict[str, Pointwise] = {}


def struct_of(function: str) -> str:
    return (POINTWISE.get(function) or DEFINED.get(function) or COMPARISONS[function]).struct
