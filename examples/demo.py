"""Run the kernels, check them against float64, and on a GPU time them: ``make demo``."""

import copy
import importlib.util
import sys
import time

import torch
from torch import Tensor, nn

import bridge
import cupy_models as models  # Our `models`, even in a project that has a folder of that name.
from bridge.workbench.environment import Environment
from cupy_kernels.runtime import gcc
from cupy_kernels.runtime.installation import InstallationError, load_cupy
from examples.plain_planar import PlainPlanarFlow, check_planar

# Written for torch's load_inline, which would need nvcc.
SWISH = """
__global__ void swish_kernel(const float* x, float* y, int64_t n) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] / (1 + expf(-x[i]));
}

torch::Tensor swish(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  auto y = torch::empty_like(x);
  const int64_t n = x.numel();
  swish_kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
  return y;
}
"""


def conv_block(device: str) -> None:
    """A convolution in torch, and all that follows it in fused kernels."""
    shape = (128, 16, 128, 128) if device == "cuda" else (2, 16, 18, 18)
    print(f"\nmodels.fuse: a conv block on an input of shape {shape}")
    block = nn.Sequential(nn.Conv2d(16, 64, 3), nn.GroupNorm(8, 64), nn.SiLU(), nn.MaxPool2d(2))
    for parameter in block[1].parameters():
        nn.init.normal_(parameter)  # The identity would hide a dropped scale or shift.
    fused, x = models.fuse(block.to(device), strict=True), torch.randn(shape, device=device)
    with torch.no_grad():
        print(models.explain(block, x))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            print(bridge.check(fused, block, x[:8]))
        if device == "cuda":
            print("forward:", bridge.bench({"ours": fused, "eager torch": block}, x))


def library_flow(device: str) -> None:
    """A masked autoregressive flow of zuko, with all its layers in one kernel."""
    rows = 256 if device == "cuda" else 16
    print(f"\nmodels.fuse_flow: zuko's MAF on {rows} rows")
    if importlib.util.find_spec("zuko") is None:
        print("Skipped, since zuko is not installed. To see it, run: pip install zuko")
        return
    import zuko

    plain = zuko.flows.MAF(features=4, context=3, transforms=3).to(device)
    fused = models.fuse_flow(copy.deepcopy(plain))
    x, context = torch.randn(rows, 4, device=device), torch.randn(rows, 3, device=device)

    def train(flow: nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(-flow(context).log_prob(x).mean(), list(flow.parameters()))

    print(models.explain(fused))
    with torch.no_grad():
        exact = copy.deepcopy(plain).double()(context.double()).log_prob(x.double())
        print(bridge.check_tensors(fused(context).log_prob(x), exact, plain(context).log_prob(x)))
    if device == "cuda":
        steps = {"ours": lambda: train(fused), "zuko": lambda: train(plain)}
        print("with a loss and backward:", bridge.bench(steps))


def inline_source(device: str) -> None:
    """A kernel and its C++ host code, built without nvcc, and built again after an edit."""
    print("\nbridge.load_inline: a source for torch's load_inline")
    try:
        gcc.compiler()
    except gcc.MissingCompiler as error:
        print(f"Skipped, since {error}")
        return
    x = torch.randn(1000, device=device)
    edited = SWISH.replace("x[i] / (1 + expf(-x[i]))", "x[i] * (1 / (1 + expf(-x[i])))")
    for label, source in {"the source": SWISH, "an edit of its kernel": edited}.items():
        start = time.perf_counter()
        extension = bridge.load_inline(
            "swish", "torch::Tensor swish(torch::Tensor x);", source, functions=["swish"]
        )
        print(f"{label} loaded in {time.perf_counter() - start:.2f} s")
        print(bridge.check(extension.swish, nn.functional.silu, x))


def planar(device: str) -> None:
    """A stack of planar flows, forward and backward."""
    print("\nmodels.PlanarFlow(dim=32, num_flows=8) on 1024 rows")
    plain, flow = PlainPlanarFlow(32, 8).to(device), models.PlanarFlow(32, 8).to(device)
    flow.load_state_dict(plain.state_dict())
    z = torch.randn(1024, 32, device=device)

    def train(module: nn.Module) -> tuple[Tensor, ...]:
        y, log_det = module(z)
        return torch.autograd.grad(y.square().mean() - log_det.mean(), list(module.parameters()))

    with bridge.trace() as launches:
        train(flow)
    print("launches:", ", ".join(launch.name.partition("<")[0] for launch in launches))
    print(check_planar(32, 8, len(z), device, grad=True))
    if device == "cuda":
        with torch.no_grad():
            print("forward:", bridge.bench({"ours": flow, "eager torch": plain}, z))
        steps = {"ours": lambda: train(flow), "eager torch": lambda: train(plain)}
        print("with a loss and backward:", bridge.bench(steps))


def choose_device() -> str:
    """Say where the kernels will run, and why not on a GPU that is there. Exit if nowhere."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    obstacles = [] if device == "cuda" else list(Environment.detect().gpu_findings())
    for obstacle in obstacles:
        print(f"The GPU cannot be used: {obstacle.cause}. To fix it:\n    {obstacle.fix}")
    try:
        load_cupy()
        if device == "cpu":
            gcc.compiler()
    except (InstallationError, gcc.MissingCompiler) as error:
        sys.exit(f"The demo cannot run: {error}")
    if device == "cuda":
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        reason = "Until then," if obstacles else "No GPU:"
        print(reason, "the same CUDA source runs in the CPU emulator, and no kernel is timed.")
    return device


def main() -> None:
    """Run on the GPU if there is one, and else in the emulator."""
    torch.manual_seed(0)
    device = choose_device()
    with bridge.emulate():  # Only matters for CPU tensors.
        conv_block(device)
        library_flow(device)
        inline_source(device)
        planar(device)


if __name__ == "__main__":
    main()
