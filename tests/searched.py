"""Small tables on which the default fit ends with each kind of model."""

import numpy as np

from opgp import kernels
from opgp.kernels.couplings import Lifted


def _table(n, columns, noise=0.05):
    x = np.linspace(0, 6, n)
    y = np.column_stack(columns(x))
    return x, y + noise * np.random.default_rng(0).normal(size=y.shape)


def _dirty():
    x, y = _table(40, lambda x: [np.sin(x)])
    y[11] = 9
    return np.r_[x, x[:5]], np.r_[y, y[:5]]


def _varying():
    x, y = _table(70, lambda x: [0 * x], 1)
    return x, np.sin(x)[:, None] + 0.01 * np.exp(0.7 * x)[:, None] * y


def _derived():
    x, y = _table(20, lambda x: [np.sin(x), np.cos(x)])
    return x, np.column_stack([y, y.sum(1)])


SEARCHED = {
    "outliers and copies": (_dirty(), None),
    "varying noise": (_varying(), kernels.VaryingNoise),
    "derived column": (_derived(), Lifted),
    "peak": (
        _table(100, lambda x: [np.sin(x) + 2 * np.exp(-(((x - 4) / 0.12) ** 2))]),
        kernels.Bump,
    ),
    "own kernels": (_table(45, lambda x: [np.sin(6 * x), x**2 / 20]), kernels.OwnKernels),
    "fidelities": (
        _table(45, lambda x: [np.sin(5 * x), 2 * np.sin(5 * x) + x**2 / 10]),
        kernels.Triangular,
    ),
}
"""For each, x and y, and the type of a part that the best model has."""
