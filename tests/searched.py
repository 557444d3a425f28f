"""Small tables on which the default fit reaches each kind of model."""

import numpy as np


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


def _peak(x):
    return [np.sin(x**1.5 / 3) + 2 * np.exp(-(((x - 4) / 0.15) ** 2))]


def _fidelities(x):
    return [np.sin(x**2 / 2), 2 * np.sin(x**2 / 2) + x**2 / 10]


SEARCHED = {
    "outliers and copies": (_dirty(), ["as an outlier", "pasted copies"]),
    "varying noise": (_varying(), ["varies with"]),
    "derived column": (_derived(), ["Lifted"]),
    "peak": (_table(100, _peak), ["bump"]),
    "fidelities": (_table(45, _fidelities), ["triangular", "+ own"]),
}
"""For each, x and y, and words by which the model's summary shows what was found or tried."""
