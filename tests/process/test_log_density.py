"""The density of each value, against SciPy's laws at the dense reference's moments."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gpytorch.kernels import MaternKernel
from scipy import stats

import opgp
from tests.catalogue import KERNELS, normal, points, problem, with_gaps
from tests.models.test_models import COMPLEX, model_of
from tests.reference import Dense, assert_close, assert_same_gradients


def moments(model, dense, x):
    mean, covariance = dense.predict(x)
    variance = covariance.reshape(mean.numel(), -1).diagonal().real.view(mean.shape)
    return mean, variance + model.likelihood.covariance.matrix.diagonal().real


@COMPLEX
def test_values_and_gradients_with_gaps(complex):
    case = problem("separable", "gaps", complex=complex)
    model, x, y = model_of(case), points(6), normal(6, 3, complex=complex)
    y[1, 2] = y[4, 0] = torch.nan
    mean, variance = moments(model, case.dense, x)
    parts = (torch.real, torch.imag) if complex else (torch.real,)
    laws = [torch.distributions.Normal(p(mean), (variance / len(parts)).sqrt()) for p in parts]
    expected = sum(law.log_prob(p(y.nan_to_num())) for p, law in zip(parts, laws, strict=True))
    found = model.predict(x, noisy=True).log_density(y)
    assert_close(found, expected.masked_fill(y.isnan(), torch.nan))
    assert_same_gradients(found.nansum(), expected[~y.isnan()].sum(), case.leaves)
    batched = model.predict(x.view(2, 3, 2), noisy=True).log_density(y.view(2, 3, 3))
    assert_close(batched, found.view(2, 3, 3))


@torch.no_grad()
def test_log_normal_values_are_scored_in_the_units_of_y():
    kernel, gram = KERNELS["separable"](2, False)
    x, y, new = points(20), normal(20, 2).exp(), points(4)
    model = opgp.ExactModel(opgp.Observations(x, y), kernel, transform="log")
    dense = Dense(gram, x, y.log(), noise_covariance=model.likelihood.covariance.matrix)
    mean, variance = moments(model, dense, new)
    values = np.array([[0.3, 2.0], [np.nan, 1.0], [0.0, 9.0], [-1.0, 0.5]])
    expected = stats.lognorm(variance.sqrt(), scale=mean.exp()).logpdf(values)
    np.testing.assert_allclose(model.predict(new, noisy=True).log_density(values), expected)


@COMPLEX
@pytest.mark.parametrize("transform", [None, "log"])
def test_a_held_out_value_scores_what_it_adds_to_the_evidence(complex, transform):
    complex = complex and not transform
    kernel = KERNELS["separable"](2, complex)[0]
    x, y = points(8), with_gaps(normal(8, 2, complex=complex).exp())
    y[3, 1] = 0.7
    model = opgp.ExactModel(opgp.Observations(x, y), kernel, transform=transform)
    found = model.loo("entry").log_density(y)
    assert torch.equal(found.isnan(), y.isnan())
    y[3, 1] = torch.nan
    options = {"likelihood": model.likelihood, "transform": transform}
    rest = opgp.ExactModel(opgp.Observations(x, y), kernel, **options)
    assert_close(found[3, 1], model.log_prob() - rest.log_prob())


def test_tables_are_matched_by_name_and_index():
    table = pd.DataFrame(normal(12, 3).numpy(), columns=["t", "a", "b"], index=np.arange(12)[::-1])
    model = opgp.fit(table[["t"]], table[["a", "b"]], kernel=MaternKernel())
    for law in model.predict(table, noisy=True), model.loo():
        expected = law.log_density(table[["a", "b"]].to_numpy())
        for y in table[["b", "a"]], table, pl.from_pandas(table[["b", "a"]]):
            assert_close(law.log_density(y), expected, 0)
        expected[:, 0] = torch.nan
        assert_close(law.log_density(table["b"]), expected, 0)
        with pytest.raises(ValueError, match="different indexes"):
            law.log_density(table.sort_index())
        with pytest.raises(ValueError, match="has the column 'c'"):
            law.log_density(table[["a", "b"]].rename(columns={"b": "c"}))


def test_each_row_of_a_long_table_is_scored_as_its_own_task():
    long = pd.DataFrame({"t": normal(12), "task": ["a", "b"] * 6, "y": normal(12)})
    model = opgp.fit(long[["t", "task"]], long["y"], task="task", kernel=MaternKernel())
    wide = model.predict(long[["t"]], noisy=True).log_density(np.tile(long[["y"]], 2))
    law = model.predict(long, noisy=True)
    assert_close(law.log_density(long["y"]), wide[range(12), [0, 1] * 6])


def test_shapes_certain_values_and_mistakes():
    x, y = points(5), normal(5)
    law = opgp.ExactModel(opgp.Observations(x, y), MaternKernel()).predict(x)
    assert_close(law.log_density(y[:, None]), law.log_density(y)[:, None])
    for bad, message in [(y[:4], "shape"), (1j * y, "complex"), (y / 0, r"y\[0\] is infinite")]:
        with pytest.raises(ValueError, match=message):
            law.log_density(bad)
    known = opgp.ExactModel(opgp.Observations([0.0, 1.0], [2.0, 3.0]), MaternKernel()).fill()
    assert known.log_density([2.0, 4.0]).tolist() == [np.inf, -np.inf]
