"""Leaving out groups of rows, against conditioning on the others."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp import kernels, solvers
from opgp._utils import memory
from opgp.linalg.inverse import Inverse
from opgp.models import held_out
from tests import catalogue
from tests.catalogue import DATA, KERNELS, normal, points, problem, with_gaps
from tests.models.test_models import COMPLEX, model_of
from tests.reference import Dense, assert_close
from tests.solvers.test_exactness import every_solver

GROUPS = torch.tensor([3, 0, 0, 1, 2, 1, 0, 4, 2, 0, 5, 0])


def check(law, dense, y, groups):
    y = y.detach().reshape(len(y), -1)
    position, q = dense.seen.nonzero()[:, 0], y.shape[1]
    means = torch.full_like(y, torch.nan, dtype=dense.dtype).flatten()
    whole = torch.full((y.numel(), y.numel()), torch.nan, dtype=dense.dtype)
    for group in groups.unique():
        held = (groups[position // q] == group).nonzero()[:, 0]
        mean, covariance = dense.leave_out(held.tolist())
        means[position[held]] = y.flatten()[position[held]] - dense.residual[held] + mean
        whole[position[held, None], position[held]] = covariance
    assert_close(law.mean.flatten(), means)
    assert_close(law.variance.flatten(), whole.diagonal().real)
    blocks = whole.view(len(y), q, len(y), q).diagonal(dim1=0, dim2=2).movedim(-1, 0)
    assert_close(law.point_covariance.reshape(blocks.shape), blocks)


@COMPLEX
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("kernel", ["separable", "rank one", "diagonal", "separable + factored"])
def test_every_exact_solver_equals_brute_force(kernel, data, complex):
    case = problem(kernel, data, n=12, complex=complex)
    model, groups = model_of(case), GROUPS.repeat(9)[: len(case.data)]
    for model.solver in every_solver(case):
        check(model.loo(groups), case.dense, case.data.y, groups)


@COMPLEX
@pytest.mark.parametrize("data", DATA)
def test_a_state_space_in_small_chunks(data, complex, monkeypatch):
    monkeypatch.setattr(catalogue, "P", 1)
    monkeypatch.setattr(held_out, "_CHUNK", 150)
    case = problem("separable", data, n=12, complex=complex)
    model, groups = model_of(case), GROUPS.repeat(9)[: len(case.data)]
    model.solver = solvers.StateSpace()
    check(model.loo(groups), case.dense, case.data.y, groups)


def test_logarithms_with_an_empty_row_and_group():
    kernel, gram = KERNELS["separable"](2, False)
    x, y = points(12), with_gaps(normal(12, 2)).exp()
    y[[1, 7]] = torch.nan
    model = opgp.ExactModel(opgp.Observations(x, y), kernel, mean=1.0, transform="log")
    noise = model.likelihood.covariance.matrix
    dense = Dense(gram, x, y.log(), mean=torch.ones_like, noise_covariance=noise)
    for by, groups in (GROUPS, GROUPS), ("point", torch.arange(12)), ([1] * 12, torch.ones(12)):
        check(model.loo(by).log, dense, y.log(), groups)


def test_tensor_outputs():
    coupling = kernels.TensorProduct(opgp.Covariance(2), opgp.Covariance(3))
    data = opgp.Observations(points(12), normal(12, 2, 3), noise=0.1)
    kernel = kernels.Separable(MaternKernel(), coupling).double()
    model = opgp.ExactModel(data, kernel, likelihood=opgp.GaussianNoise(None))
    dense = Dense(lambda a, b: kernel.gram(a, b).to_dense(), data.x, data.y, noise=0.1)
    check(model.loo(GROUPS), dense, data.y, GROUPS)
    assert model.loo(GROUPS).mean.shape == (12, 2, 3)


@pytest.fixture(scope="module")
def model():
    index = np.arange(12)[::-1]
    y = pd.Series(np.sin(index), index)
    return opgp.fit(pd.DataFrame({"t": index}, index), y, kernel=MaternKernel())


def test_labels_of_any_kind(model):
    numbers, expected = GROUPS.tolist(), model.loo(GROUPS).mean
    words, days = [f"site {i}" for i in numbers], np.datetime64("2024-01-01", "ns") + numbers
    for by in [
        words,
        list(GROUPS),
        np.array(words),
        days,
        [(i % 2, str(i // 2)) for i in numbers],
        [[0, "0", 0.5, b"0", datetime.date.min, frozenset()][i] for i in numbers],
        pd.Series(words, model.index, "category"),
        pd.Series(days, model.index),
        pd.Index(numbers),
        pd.Categorical(words),
        pd.MultiIndex.from_arrays([words, numbers]),
        pl.Series(words),
    ]:
        assert_close(model.loo(by=by).mean, expected, 1e-12)
    assert model.loo(words).to_frame().index.equals(model.index)
    with pytest.raises(TypeError, match="Each group is predicted from different data"):
        model.loo(words).sample()


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("site", "a label for each row"),
        (None, "a label for each row"),
        (np.zeros((12, 2)), r"ndarray of shape \(12, 2\)"),
        (pl.DataFrame({"a": range(12)}), "several columns"),
        ([0] * 11, "11 labels, but the data have 12 rows"),
        ([[0]] * 12, "not hashable"),
        (pd.Series(range(12)), "different indexes"),
        *(([1] * 11 + [null], "missing in row 11") for null in (None, np.nan, pd.NA, pd.NaT)),
        ([(1, np.nan)] * 12, "missing in row 0"),
        (pl.Series(["a", None] * 6), "missing in row 1"),
        (np.ma.masked_equal(range(12), 2), "missing in row 2"),
    ],
)
def test_bad_labels_are_named(model, by, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.loo(by)


def test_memory_follows_the_chunk_and_the_largest_group(monkeypatch):
    model = opgp.ExactModel(opgp.Observations(points(200), normal(200)), MaternKernel())
    widths, solve = [], Inverse.solve
    monkeypatch.setattr(Inverse, "solve", lambda i, v: widths.append(v.shape[-1]) or solve(i, v))
    monkeypatch.setattr(held_out, "_CHUNK", 2000)
    model.loo(np.arange(200) % 2)
    assert max(widths) == 10
    monkeypatch.setattr(memory, "fits", lambda size, _: size < 1e6)
    with pytest.raises(MemoryError, match="a group of 200 values"):
        model.loo(np.zeros(200))
