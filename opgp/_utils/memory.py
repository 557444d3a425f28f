"""Refusing work that cannot fit, before it is allocated."""

import psutil
import torch

SMALL = 2**28
"""Bytes that are allocated without asking the system."""

AT_SCALE = (
    "Use fewer points, or one of two approximations: solver=opgp.solvers.Inducing(points=500) is "
    "linear in the points, and solver=opgp.solvers.Iterative() quadratic and more accurate."
)


def fits(size: float, device: torch.device) -> bool:
    return size <= SMALL or size <= available(device)


def require_memory(size: float, device: torch.device, job: str, remedy: str) -> None:
    if not fits(size, device):
        raise MemoryError(
            f"{job} needs about {size / 1e9:,.1f} GB, and {available(device) / 1e9:,.1f} GB "
            f"are free on {device}. {remedy}"
        )


def available(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
