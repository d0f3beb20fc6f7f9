"""Run the kernels, check them against float64, and on a GPU time them: ``make demo``."""

import torch
from torch import Tensor, nn

import bridge
import cupy_models as models  # Our `models`, even in a project that has a folder of that name.
from examples.plain_planar import PlainPlanarFlow, check_planar


def planar(device: str) -> None:
    """A stack of planar flows, forward and backward."""
    print("\nPlanarFlow(dim=32, num_flows=8) on 1024 rows")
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


def conv_block(device: str) -> None:
    """A convolution in torch, and all that follows it in fused kernels."""
    shape = (128, 16, 128, 128) if device == "cuda" else (2, 16, 18, 18)
    print(f"\nA conv block on an input of shape {shape}")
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


def main() -> None:
    """Run on the GPU if there is one, and else in the emulator."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("No GPU: the same CUDA source runs in the CPU emulator, and nothing is timed.")
    with bridge.emulate():  # Only matters for CPU tensors.
        planar(device)
        conv_block(device)


if __name__ == "__main__":
    main()
