"""The pointwise ops, one in each row."""

from collections import ChainMap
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
    "logsigmoid": Pointwise("Logsigmoid", "input", "F.logsigmoid(input)"),
    "celu": Pointwise("Celu", "x alpha", "F.celu(x, alpha)", numbers=1),
    "prelu": Pointwise("Prelu", "x slope", "x.where(x > 0, x * slope)"),
    "hardshrink": Pointwise("Hardshrink", "x width", "F.hardshrink(x, width)", numbers=1),
    "softshrink": Pointwise("Softshrink", "x width", "F.softshrink(x, width)", numbers=1),
    "threshold": Pointwise("Threshold", "x limit other", "F.threshold(x, limit, other)", numbers=2),
    "lerp": Pointwise("Lerp", "input end weight", "input.lerp(end, weight)", "lerp"),
    "sin": Pointwise("Sin", "input", "input.sin()", "sin"),
    "cos": Pointwise("Cos", "input", "input.cos()", "cos"),
    "tan": Pointwise("Tan", "input", "input.tan()", "tan"),
    "asin": Pointwise("Asin", "input", "input.asin()", "asin arcsin"),
    "acos": Pointwise("Acos", "input", "input.acos()", "acos arccos"),
    "atan": Pointwise("Atan", "input", "input.atan()", "atan arctan"),
    "sinh": Pointwise("Sinh", "input", "input.sinh()", "sinh"),
    "cosh": Pointwise("Cosh", "input", "input.cosh()", "cosh"),
    "asinh": Pointwise("Asinh", "input", "input.asinh()", "asinh arcsinh"),
    "acosh": Pointwise("Acosh", "input", "input.acosh()", "acosh arccosh"),
    "atanh": Pointwise("Atanh", "input", "input.atanh()", "atanh arctanh"),
    "exp2": Pointwise("Exp2", "input", "input.exp2()", "exp2"),
    "expm1": Pointwise("Expm1", "input", "input.expm1()", "expm1"),
    "log2": Pointwise("Log2", "input", "input.log2()", "log2"),
    "log10": Pointwise("Log10", "input", "input.log10()", "log10"),
    "log1p": Pointwise("Log1p", "input", "input.log1p()", "log1p"),
    "erf": Pointwise("Erf", "input", "input.erf()", "erf"),
    "erfc": Pointwise("Erfc", "input", "input.erfc()", "erfc"),
    "erfinv": Pointwise("Erfinv", "input", "input.erfinv()", "erfinv"),
    "sign": Pointwise("Sign", "input", "input.sign()", "sign sgn"),
    "floor": Pointwise("Floor", "input", "input.floor()", "floor"),
    "ceil": Pointwise("Ceil", "input", "input.ceil()", "ceil"),
    "round": Pointwise("Round", "input", "input.round()", "round"),
    "trunc": Pointwise("Trunc", "input", "input.trunc()", "trunc fix"),
    "frac": Pointwise("Frac", "input", "input.frac()", "frac"),
    "atan2": Pointwise("Atan2", "input other", "input.atan2(other)", "atan2 arctan2"),
    "hypot": Pointwise("Hypot", "input other", "input.hypot(other)", "hypot"),
    "logaddexp": Pointwise("Logaddexp", "input other", "input.logaddexp(other)", "logaddexp"),
    "xlogy": Pointwise("Xlogy", "input other", "input.xlogy(other)", "xlogy"),
    "fmod": Pointwise("Fmod", "input other", "input.fmod(other)", "fmod"),
    "remainder": Pointwise("Remainder", "input other", "input.remainder(other)", "remainder mod"),
}

# These give a mask, through which no gradient flows.
TESTS = {
    "eq": Pointwise("Equal", "input other", "input == other", "eq"),
    "ne": Pointwise("NotEqual", "input other", "input != other", "ne not_equal"),
    "lt": Pointwise("Less", "input other", "input < other", "lt less"),
    "le": Pointwise("LessEqual", "input other", "input <= other", "le less_equal"),
    "gt": Pointwise("Greater", "input other", "input > other", "gt greater"),
    "ge": Pointwise("GreaterEqual", "input other", "input >= other", "ge greater_equal"),
    "isnan": Pointwise("IsNan", "input", "input.isnan()", "isnan"),
    "isinf": Pointwise("IsInf", "input", "input.isinf()", "isinf"),
    "isfinite": Pointwise("IsFinite", "input", "input.isfinite()", "isfinite"),
    "logical_not": Pointwise("Not", "input", "input.logical_not()", "logical_not"),
    "logical_and": Pointwise("And", "input other", "input.logical_and(other)", "logical_and"),
    "logical_or": Pointwise("Or", "input other", "input.logical_or(other)", "logical_or"),
    "logical_xor": Pointwise("Xor", "input other", "input.logical_xor(other)", "logical_xor"),
}

# These take a mask, or compare on their way.
CHOICES = {
    "where": Pointwise("Where", "condition then other", "then.where(condition != 0, other)"),
    "where_same": Pointwise(
        "WhereSame", "a b then other", "then.where((a == b) | (a.isnan() & b.isnan()), other)"
    ),
}
COMPARISONS = TESTS | CHOICES

# Parts of losses. The first two fail on operands out of range.
LOSSES = {
    "class_index": Pointwise(
        "ClassIndex", "x classes ignored", "class_index(x, classes, ignored)", numbers=2
    ),
    "binary_cross_entropy": Pointwise(
        "BinaryCrossEntropy", "x target", "F.binary_cross_entropy(x, target, reduction='none')"
    ),
    "logistic_loss": Pointwise(
        "LogisticLoss",
        "x target weight",
        "F.binary_cross_entropy_with_logits(x, target, reduction='none', pos_weight=weight)",
    ),
    "huber": Pointwise(
        "Huber", "x delta", "F.huber_loss(x, x.new_zeros(x.shape), 'none', delta)", numbers=1
    ),
}

# Users' own, from defined.py.
DEFINED: dict[str, Pointwise] = {}

ROWS = ChainMap(POINTWISE, COMPARISONS, LOSSES, DEFINED)


def struct_of(function: str) -> str:
    return ROWS[function].struct
