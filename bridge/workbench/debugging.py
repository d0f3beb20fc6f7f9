"""`bridge.debug`: make a GPU fault surface at the launch that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bridge.modes import Launch, observers


@contextmanager
def debug() -> Iterator[None]:
    """Synchronise after each launch, and raise an error that names the kernel if it faulted.

    Launches are asynchronous, so otherwise a fault is raised by some later, innocent call.
    Launches that a CUDA graph is capturing do not run, and are not waited for.
    """
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()  # An earlier fault is not one of the launches to come.
    observers.insert(0, wait_for)
    try:
        yield
    finally:
        observers.remove(wait_for)


def wait_for(launch: Launch) -> None:
    """Wait until `launch` has run, and name it if it faults."""
    if launch.device.type != "cuda":
        return  # The emulator has already run it, and reports its own faults.
    with torch.cuda.device(launch.device):
        if torch.cuda.is_current_stream_capturing():
            return
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RuntimeError(
                f"kernel {launch.kernel.signature} of {launch.kernel.source.name} faulted on "
                f"{launch.device} with grid {launch.grid} and block {launch.block}: {cause}\n"
                "CUDA cannot recover from this: restart Python. To find the line, repeat the "
                "launch with small CPU tensors inside `with bridge.emulate():`"
            ) from None
