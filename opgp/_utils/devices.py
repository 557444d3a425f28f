"""Where to compute. What is on the host, as lists and arrays are, follows what is not."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn


def _tensors(holder: Tensor | nn.Module | None) -> Iterator[Tensor | None]:
    if isinstance(holder, nn.Module):
        for part in holder.modules():
            yield from part._parameters.values()
            yield from part._buffers.values()
    else:
        yield holder


def accelerator(*holders: Tensor | nn.Module | None) -> torch.device | None:
    """The first device other than the host that holds a value of these."""
    found = (t for holder in holders for t in _tensors(holder) if t is not None)
    return next((t.device for t in found if not t.is_cpu and t.numel()), None)


def follow(tensor: Tensor, *leaders: Tensor | nn.Module | None) -> Tensor:
    """`tensor`, moved from the host if one of `leaders` is elsewhere."""
    return tensor.to(device=accelerator(tensor, *leaders))


def fixed_order(count: int, device: torch.device) -> Tensor:
    """A shuffle that is the same on every call and every device."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(count, generator=generator, device="cpu").to(device)


@contextmanager
def on_host() -> Iterator[None]:
    """For bookkeeping that is done on the host whatever the default device. It also decorates."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
