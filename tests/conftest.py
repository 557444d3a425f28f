import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.standin import stand_in

os.environ["MPLBACKEND"] = "Agg"


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # the workers already fill the cores
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def data_dir():
    """The published data sets; see docs/results.md."""
    path = Path(os.environ.get("OPGP_DATA", "data"))
    if not path.is_dir():
        pytest.skip("set OPGP_DATA to the folder of the published data sets")
    return path


@pytest.fixture
def cuda():
    """Makes "cuda" a device: the real one if there is one, and else the stand-in."""
    with nullcontext() if torch.cuda.is_available() else stand_in():
        yield
