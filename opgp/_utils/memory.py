"""How much memory is free, and refusing work that cannot fit before it is allocated."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

SMALL = 2**28
"""Bytes that are allocated without asking the system."""

AT_SCALE = (
    "Use fewer points, or one of two approximations: solver=opgp.solvers.Inducing(points=500) is "
    "linear in the points, and solver=opgp.solvers.Iterative() quadratic and more accurate."
)

PROCESS = Path("/proc/self")

_BYTES_PER_TILE_NUMBER = 512
"""A solver holds up to four tiles, of complex doubles, and several temporaries for each."""

_CGROUP_FILES = {  # the limits, the use, and the prefix of the counts that include subgroups
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def fits(size: float, device: torch.device) -> bool:
    return size <= SMALL or size <= available(device)


def require_memory(size: float, device: torch.device, job: str, remedy: str) -> None:
    if not fits(size, device):
        raise MemoryError(
            f"{job} needs about {size / 1e9:,.1f} GB, and {available(device) / 1e9:,.1f} GB "
            f"are free on {device}. {remedy}"
        )


def tile_size(device: torch.device) -> int:
    """Numbers in a tile of the kernel: they stay in a processor's cache, or keep a GPU busy.

    It is a power of two, so that it holds steady while the free memory changes a little.
    """
    if device.type == "cpu":
        return 2**19
    room = available(device) // _BYTES_PER_TILE_NUMBER
    return 2 ** min(max(room.bit_length() - 1, 16), 26)


def available(device: torch.device) -> int:
    """Bytes. On the host, within the limits of a container or a batch job."""
    if device.type != "cuda":
        rooms = (room for group in _cgroups(PROCESS) for room in _rooms(*group))
        return min([psutil.virtual_memory().available, *rooms])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@cache
def _cgroups(process: Path) -> list[tuple[Path, str]]:
    """The folder and the version of the process's memory cgroup, and of each one above it."""
    found = []
    with suppress(OSError, ValueError):  # only Linux has them
        groups = {}
        for line in (process / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = Path(path)
        for line in (process / "mountinfo").read_text().splitlines():
            _, _, _, root, mount, *_, version, _, options = line.split(" ")
            if version in groups and (version == "cgroup2" or "memory" in options.split(",")):
                # A container mounts its own group, whose name on the host it may not know.
                group = groups[version]
                own = group.relative_to(root) if group.is_relative_to(root) else Path()
                found += [(mount / part, version) for part in (own, *own.parents)]
    return found


def _rooms(folder: Path, version: str) -> Iterator[int]:
    """What is left under each limit of a group. Cached files count as free, as they give way."""
    limits, use, prefix = _CGROUP_FILES[version]
    for name in limits:
        with suppress(OSError, ValueError):  # no such limit, or "max"
            limit = int((folder / name).read_text())
            room = limit - int((folder / use).read_text())
            with suppress(OSError):
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room += sum(int(counts.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
            yield min(max(room, 0), limit)
