import os
from pathlib import Path

import pytest
import torch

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
