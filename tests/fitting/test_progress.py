"""A slow fit shows a progress bar on a terminal, and nowhere else."""

import contextlib
import io
import time

import pytest
import torch
from gpytorch.kernels import RBFKernel

import opgp


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal = terminal

    def isatty(self):
        return self.terminal


@pytest.mark.parametrize("terminal", [True, False], ids=["terminal", "file"])
def test_a_slow_fit_shows_progress_on_a_terminal_only(terminal, capsys):
    pauses = iter(2 * [0.6])  # the bar appears after a second

    def warp(x):
        time.sleep(next(pauses, 0) if torch.is_grad_enabled() else 0)
        return x

    kernel = opgp.kernels.Separable(RBFKernel(), opgp.Covariance(1)).warp(warp)
    with contextlib.redirect_stderr(Stream(terminal)) as stream:
        opgp.fit(torch.arange(9), torch.arange(9) % 3, kernel=kernel)
    assert next(pauses, None) is None
    assert "opgp.fit" in stream.getvalue() if terminal else stream.getvalue() == ""
    assert capsys.readouterr().out == ""
