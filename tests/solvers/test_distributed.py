"""Two gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.reference import assert_close
from tests.worker import results

OPTIONS = {"cwd": Path(__file__).parents[2], "text": True, "stderr": subprocess.PIPE}
LOOPBACK = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_torchrun_gives_the_answer_of_one_process(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, "-m", "tests.worker", "runs", tmp_path], env=LOOPBACK, timeout=300, **OPTIONS
    )
    assert done.returncode == 0, done.stderr
    for first, second, alone in zip(
        *(torch.load(tmp_path / f"{i}.pt") for i in (0, 1)), results(False), strict=True
    ):
        assert torch.equal(first, second)
        assert_close(first, alone, 1e-6)


@pytest.mark.parametrize(("mode", "message"), [("dies", "Connection"), ("differs", "same data")])
def test_a_fault_in_one_process_ends_the_other(mode, message, tmp_path):
    """Without torchrun, which would kill the survivor before it could notice."""
    env = LOOPBACK | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, "-m", "tests.worker", mode, tmp_path]
    workers = [subprocess.Popen(command, env=env | {"RANK": rank}, **OPTIONS) for rank in "01"]
    try:
        errors = [worker.communicate(timeout=120)[1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all(worker.returncode for worker in workers), errors  # it may abort as it exits
    assert message in errors[0]


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        results(True)
