"""A Hypothesis strategy for small modules, and for the calls that a user makes of them."""

import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fuse_support import channels_last
from hypothesis import strategies as st
from torch import nn

from benchmarks.blocks_measure import randomize

# {a} and {b} are earlier values, and {v} is the new one. A line that torch refuses is left out.
LAYERS = [
    *("m.conv({a})", "m.plain_conv({a})", "m.up({a})", "m.batch_norm({a})", "m.group_norm({a})"),
    *("m.instance_norm({a})", "m.layer_norm({a})", "m.linear({a})", "m.average_norm({a})"),
    *("m.normed_conv({a})", "F.rms_norm({a}, {a}.shape[-1:], eps=0.1)", "m.dropout({a})"),
]
ARITHMETIC = [
    *("{a} + {b}", "{a} - 0.5 * {b}", "{a} * {b}.sigmoid()", "{a} / ({b} * {b} + 1)", "-{a}"),
    *("{a} * m.gain", "{a} + m.shift", "{a} - m.center", "{a} * m.scale", "{a} / {a}.shape[0]"),
    *("{a}.tanh()", "F.gelu({a})", "F.silu({a})", "F.softplus({a})", "{a}.tanh().exp()"),
    *("{a} - m.batch_norm.running_mean.view(-1, 1, 1)", "{a} + torch.ones_like({b})"),
    *("{a}.sin()", "{a}.erf()", "F.logsigmoid({a})", "{a}.lerp({b}, 0.3)", "F.glu({a}, 1)"),
    *("torch.where(m.center > 0, {a}, {b})", "{a}.masked_fill(m.center < 0, 0.5)"),
    *("F.dropout({a}.tanh(), 0.3, m.training) + {b}", "m.linear({a}).tanh()"),
]
REDUCTIONS = [
    *("{a}.mean(-1, keepdim=True)", "{a}.sum(0)", "{a}.mean()", "{a}.mean((2, 3), True)"),
    *("{a}.softmax(1)", "{a}.log_softmax(-1)", "{a}.logsumexp(1, True)"),
    *("{a}.var(-1, correction=0, keepdim=True)", "F.adaptive_avg_pool2d({a}, 1)"),
    *("{a}.cumsum(-1)", "{a}.flip(1).cumsum(1).flip(1)", "{a}.cos().cumprod(-1)"),
    *("{a}.cos().prod(-1, True)", "F.mse_loss({a}, {b}.expand_as({a}))"),
    "F.cross_entropy({a}, {b}.softmax(1), reduction='none')",
    "F.cross_entropy({a}, torch.ones_like({a}[:, 0], dtype=torch.long), label_smoothing=0.1)",
    "F.binary_cross_entropy_with_logits({a}, {b}.sigmoid())",
    # In channels_last, torch's own CUDA gradient of a padded average pool is wrong.
    "F.avg_pool2d({a}.contiguous(), 3, 1, 1)",
]
VIEWS = [
    *("{a}.clone()", "{a}.contiguous()", "{a}.detach()", "{a}.flatten(2)", "{a}.view_as({a})"),
    *("{a}.reshape({b}.shape)", "{a}.transpose(-1, -2)", "{a}[..., :1]", "{a}[:, ::2]", "{a}[0]"),
    *("{a}.chunk(2, 1)[-1]", "{a}[None].squeeze(0)", "{a}.expand_as({b})", "{a}.double()"),
    *("{a}.contiguous(memory_format=torch.channels_last)", "{a}.float()", "{a}.type_as({b})"),
]
MOVES = [
    *("torch.cat([{a}, {b}], 0)", "torch.cat([{a}, {b}], -1)", "torch.stack([{a}, {b}]).sum(0)"),
    *("torch.cat([{a}[:, 1:], {b}[:, :1]], 1)", "F.pad({a}, (1, 0))[..., :-1]", "{a}.flip(1, -1)"),
    *("F.pad({a}, (1, 1, 0, 1), 'replicate')", "F.pad({a}, (0, 1, 0, 0), 'reflect')"),
    *("{a}.roll(1, -1)", "F.channel_shuffle({a}, 2)", "F.pixel_shuffle({a}, 2)"),
    *("F.interpolate({a}, size={b}.shape[2:])", "F.adaptive_avg_pool2d({a}, (2, 3))"),
    "F.interpolate({a}, scale_factor=2, mode='bilinear')",
    "{v} = torch.cat([{a}, {b}], 2); {v} = torch.cat([{v}, {v}.tanh()], 2); "
    "{v} = torch.cat([{a}, {v}], 2).tanh()",
]
WRITES = [
    *("{a}.tanh_()", "{a}.mul_(0.5)", "{a}.add_({b}.sigmoid())", "{a}.zero_()"),
    *("F.silu({a}, inplace=True)", "{a}.copy_({b}.tanh())", "{a}.detach().mul_(0.5)"),
    "{v} = {a}; {v} += {b}.tanh()",
    "{v} = {a}; {v}[..., 0] = 0.5",
    "{v} = {a}; m.center.mul_(0.5).add_({a}.detach().mean())",
    "with torch.no_grad(): {v} = {a}.mul_(0.5)",
]
IN_TORCH = [
    *("torch.special.ndtr({a})", "{a}.logcumsumexp(-1)"),
    "{a} * (torch.ones_like({b}).cumsum(-1) > 2)",
    *("m.hooked({a})", "F.dropout2d({a}, 0.3, m.training)"),
    "F.interpolate({a}, size={b}.shape[2:], mode='bicubic')",
    "{a} + torch.rand({a}.shape, device={a}.device, dtype={a}.dtype)",
    "with torch.no_grad(): {v} = {a}.tanh()",
    "{a} * ({b}.tanh() * m.gain > -9)",
    "{v} = torch.zeros_like({a}); {v}[:] = {b}.softmax(1) * m.shift",
]
# In half precision, rounding moves values across kinks and makes ties, where gradients jump.
KINKED = [
    *("{a}.relu()", "F.relu({a}, inplace=True)", "F.leaky_relu({a}, 0.2)", "{a}.clamp(-0.4, 0.7)"),
    *("F.max_pool2d({a}, 2, 1, 1)", "{a}.amax(1, True)", "{a}.max(-1, True)[0]"),
    *("torch.maximum({a}, m.gain)", "F.prelu({a}, m.gain.flatten())", "F.celu({a}, 0.5)"),
    *("F.normalize({a}, eps=0.1)", "{a}.norm(1, -1, True)", "F.smooth_l1_loss({a}, {a} * 0.3)"),
]
SMOOTH = [LAYERS, ARITHMETIC, ARITHMETIC, REDUCTIONS, VIEWS, MOVES, WRITES, IN_TORCH]
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels_last": lambda x: channels_last(x.clone()),
    "transposed": lambda x: x.mT.clone(memory_format=torch.contiguous_format).mT,
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
}
PARTS = {
    "conv": lambda width: nn.Conv2d(4, 4, 3, padding=1),
    "plain_conv": lambda width: nn.Conv2d(4, 4, 1, bias=False),
    "up": lambda width: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2),
    "normed_conv": lambda width: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    "batch_norm": lambda width: nn.BatchNorm2d(4, 0.1),
    "average_norm": lambda width: nn.BatchNorm2d(4, 0.1, momentum=None, affine=False),
    "instance_norm": lambda width: nn.InstanceNorm2d(4, 0.1, track_running_stats=True),
    # With weights, eager's backward crashes on the CPU for a detached channels_last input.
    "group_norm": lambda width: nn.GroupNorm(2, 4, 0.1, affine=False),
    "layer_norm": lambda width: nn.LayerNorm(width, 0.1),
    "linear": lambda width: nn.Linear(width, width),
    "dropout": lambda width: nn.Dropout(0.3),
    "hooked": lambda width: _hooked(nn.Tanh()),
    "gain": lambda width: nn.Parameter(torch.randn(4, 1, 1)),
    "shift": lambda width: nn.Parameter(torch.randn(width)),
    "scale": lambda width: nn.Parameter(torch.randn(())),
    "center": lambda width: nn.Buffer(torch.randn(4, 1, 1)),
}


class Call(NamedTuple):
    """One step of a user's loop.

    Attributes:
        used: the results that the loss reads.
        written: the inputs and results, counted in that order, that change before backward.
        tracked: whether autograd sees those writes.
        backward: one pass for all results, one for each, or a gradient penalty.
    """

    batch: int
    training: bool
    grad_mode: bool
    used: tuple[int, ...]
    written: tuple[int, ...]
    tracked: bool
    backward: str


class Program(NamedTuple):
    """A forward of x and y. `trained` names those of them and of the parts that need gradients."""

    lines: tuple[str, ...]
    returned: tuple[str, ...]
    space: tuple[int, int]
    dtype: torch.dtype
    autocast: bool
    layouts: tuple[str, str]
    trained: tuple[str, ...]
    calls: tuple[Call, ...]

    @property
    def source(self):
        body = [*self.lines, f"return {', '.join(self.returned)},"]
        return "\n    ".join(["def forward(m, x, y):", *body])

    def module(self, device):
        """The same module each time."""
        torch.manual_seed(0)
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        module = type("Module", (nn.Module,), {"forward": scope["forward"]})()
        for name in _parts_in(self.source):
            setattr(module, name, PARTS[name](self.space[1]))
        randomize(module)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name.partition(".")[0] in self.trained)
        return module.to(device, self.dtype)

    def inputs(self, batch, device):
        """The leaves, and from them the arguments, which the forward may write to."""
        shape = (batch, 4, *self.space)
        leaves = [
            torch.randn(shape).to(device, self.dtype).requires_grad_(name in self.trained)
            for name in "xy"
        ]
        x, y = (
            LAYOUTS.get(layout, torch.clone)(leaf)
            for layout, leaf in zip(self.layouts, leaves, strict=True)
        )
        return leaves, (x, {"x": x, "a view of x": x[:]}.get(self.layouts[1], y))


def _hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


def _parts_in(source):
    return [name for name in PARTS if f"m.{name}" in source]


def _subsets(items, **sizes):
    return st.lists(st.sampled_from(items), unique=True, **sizes).map(tuple)


def _draw_lines(draw, space, kinds):
    """The lines, and the names of all values."""
    parts = nn.Module()
    scope = {"torch": torch, "F": F, "m": parts}
    scope |= {name: torch.ones(2, 4, *space) for name in "xy"}
    lines, names = [], ["y", "x"]
    for _ in range(draw(st.integers(2, 9))):
        template = draw(st.sampled_from(draw(st.sampled_from(kinds))))
        a = draw(st.sampled_from([names[-1]] * len(names) + names))
        b, v = draw(st.sampled_from(names)), f"v{len(lines)}"
        line = (template if "{v}" in template else "{v} = " + template).format(a=a, b=b, v=v)
        for name in _parts_in(line):
            setattr(parts, name, PARTS[name](space[1]))
        with contextlib.suppress(RuntimeError, ValueError, IndexError), torch.no_grad():
            exec(line, scope)
            lines.append(line)
            names.append(v)
    return tuple(lines), names


@st.composite
def programs(draw):
    dtypes = [torch.float32] * 4 + [torch.float64] * 2 + [torch.float16, torch.bfloat16]
    dtype, space = draw(st.sampled_from(dtypes)), draw(st.sampled_from([(3, 3), (2, 4), (1, 5)]))
    autocast = dtype == torch.float32 and draw(st.sampled_from([False] * 5 + [True]))
    is_half = autocast or dtype.itemsize == 2
    lines, names = _draw_lines(draw, space, SMOOTH if is_half else [*SMOOTH, KINKED])
    returned = (names[-1], *draw(_subsets(names, max_size=2)))
    holders = ["x", "y", *_parts_in("\n".join(lines))]
    frozen = draw(_subsets(holders, max_size=2))
    # torch's own second derivative of weight_norm is wrong.
    passes = ["together", "together", "each", *["penalty"] * ("normed_conv" not in holders)]
    call = st.builds(
        Call,
        batch=st.sampled_from([2, 2, 3, 1]),
        training=st.sampled_from([True, True, False]),
        grad_mode=st.sampled_from([True] * 5 + [False]),
        used=_subsets(range(len(returned)), min_size=1),
        written=st.just(()) | _subsets(range(2 + len(returned)), min_size=1, max_size=2),
        tracked=st.booleans(),
        backward=st.sampled_from(passes),
    )
    first = draw(call)
    later = draw(st.sampled_from([(), (), (first,), (first._replace(batch=5),), None]))
    return Program(
        lines,
        returned,
        space,
        dtype,
        autocast,
        (
            draw(st.sampled_from(["contiguous", "channels_last", *LAYOUTS])),
            draw(st.sampled_from(["contiguous"] * 4 + [*LAYOUTS, "x", "a view of x"])),
        ),
        tuple(name for name in holders if name not in frozen),
        (first, *((draw(call),) if later is None else later)),
    )
