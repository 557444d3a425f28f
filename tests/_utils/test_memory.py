"""Free memory under the limits of a cgroup, and tiles on a small GPU."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from gpytorch.kernels import MaternKernel, RQKernel

import opgp
from opgp._utils import memory
from opgp.solvers import Inducing, Iterative
from tests.catalogue import normal, points

GB, HOST = 10**9, torch.device("cpu")


def v2(limit, used, cached=0, high="max"):
    counts = f"anon 1\nfile 1\nactive_file {cached // 4}\ninactive_file {3 * cached // 4}\n"
    return {"max": limit, "high": high, "current": used, "stat": counts}


def v1(limit, used, cached=0):
    counts = f"inactive_file 0\ntotal_active_file 0\ntotal_inactive_file {cached}\n"
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": counts}


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
UNLIMITED = 9223372036854771712

# The process's groups; the file system and the group at its mount; each folder's files; the room.
MACHINES = {
    "container": ("0::/", V2, "/", {".": v2(4 * GB, GB)}, 3 * GB),
    "cached files": ("0::/", V2, "/", {".": v2(4 * GB, 4 * GB, 2 * GB)}, 2 * GB),
    "throttled": ("0::/", V2, "/", {".": v2("max", GB, high=2 * GB)}, GB),
    "over its limit": ("0::/", V2, "/", {".": v2(GB, 2 * GB)}, 0),
    "no limit": ("0::/user", V2, "/", {"user": v2("max", GB)}, 100 * GB),
    "limit above the host's": ("0::/", V2, "/", {".": v2(500 * GB, GB)}, 100 * GB),
    "step of a job": (
        "0::/job/step/task",
        V2,
        "/",
        {"job": v2(8 * GB, 7 * GB), "job/step": v2(4 * GB, GB), "job/step/task": v2("max", GB)},
        GB,
    ),
    "v1 job": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/",
        V1,
        "/",
        {".": v1(UNLIMITED, 50 * GB), "slurm/job": v1(8 * GB, 5 * GB, 2 * GB), "other": v1(1, 1)},
        5 * GB,
    ),
    "v1 container": ("4:memory:/docker/1f", V1, "/docker/1f", {".": v1(4 * GB, GB)}, 3 * GB),
    "v1 container with its own names": ("4:memory:/", V1, "/pod", {".": v1(2 * GB, GB)}, GB),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 100 GB free, whose /proc/self and cgroups are folders of the test."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(memory, "PROCESS", tmp_path, raising=False)

    def build(groups, system, root, folders):
        mount = tmp_path / "groups"
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        (tmp_path / "mountinfo").write_text(
            "27 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"40 27 0:36 {root} {mount} rw,relatime shared:4 - {system}\n"
        )
        for folder, files in folders.items():
            (mount / folder).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (mount / folder / f"memory.{name}").write_text(f"{value}".strip() + "\n")

    return build


@pytest.mark.parametrize("name", MACHINES)
def test_free_memory_is_within_every_cgroup(machine, name):
    *description, room = MACHINES[name]
    machine(*description)
    assert memory.available(HOST) == room


def test_without_cgroups_the_host_is_believed(machine):
    assert memory.available(HOST) == 100 * GB


def test_a_job_past_its_limit_is_refused(machine):
    machine("0::/", V2, "/", {".": v2(GB, GB // 2)})
    with pytest.raises(MemoryError, match=r"0\.5 GB are free"):
        opgp.kernels.Separable(MaternKernel(), torch.eye(1)).gram(points(5000))


@pytest.mark.parametrize("solver", [Iterative(rank=100, tolerance=0.9), Inducing(100)], ids=repr)
def test_tiles_fit_a_small_gpu(cuda, solver, monkeypatch):
    """A GPU of 4 GB, at a scale of 1 to 512."""
    free, sizes = 2**32 // 512, []
    monkeypatch.setattr(memory, "SMALL", memory.SMALL // 512)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    n = 1000 if isinstance(solver, Iterative) else 4000
    kernel = RQKernel().double().cuda()
    kernel.forward = lambda a, b, own=kernel.forward, **options: (
        sizes.append(a.shape[:-1].numel() * b.shape[-2]) or own(a, b, **options)
    )
    data = opgp.Observations(points(n).cuda(), normal(n).cuda(), noise=1.0)
    density = opgp.GaussianProcess(kernel).log_prob(data, solver=solver)
    assert density.item() / n == pytest.approx(-1.42, abs=0.08)  # that of the noise alone
    assert 8 * max(sizes) <= free / 4


@pytest.mark.parametrize(("gigabytes", "size"), [(0, 16), (4, 22), (8, 23), (80, 26)])
def test_tiles_grow_with_the_free_memory(gigabytes, size, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: gigabytes * GB)
    assert memory.tile_size(torch.device("cuda")) == 2**size
    assert memory.tile_size(HOST) == 2**19
