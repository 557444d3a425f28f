"""Rows that are added to a factorization give what one factorization of all rows gives."""

import pytest
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp.solvers import extended
from tests.catalogue import DATA, KERNELS, normal, points, problem
from tests.reference import assert_close, assert_draws, assert_same_gradients

REUSED = "reuse that factorization"


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(extended, "_CHEAP", 0)


def in_steps(case):
    n = len(case.data)
    posterior = case.prior
    for rows in torch.arange(n).tensor_split([n - 3, n - 1]):
        with torch.no_grad():
            posterior = posterior.condition(case.data.take(rows))
    return posterior


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize(
    ("kernel", "data"),
    [*(("separable", data) for data in DATA), *((kernel, "gaps") for kernel in KERNELS)],
)
def test_against_the_reference(always, kernel, data, complex):
    case, x = problem(kernel, data, n=15, complex=complex), points(4).requires_grad_()
    posterior, (mean, covariance) = in_steps(case), case.dense.predict(x)
    assert (REUSED in posterior.report.reason) == (data != "same directions")
    law = posterior.detach().predict(x)
    blocks = covariance.diagonal(dim1=0, dim2=2).movedim(-1, 0)
    assert_close(law.mean, mean)
    assert_close(law.covariance, covariance)
    assert_close(law.point_covariance, blocks)
    total = mean.real.sum() + blocks.diagonal(dim1=1, dim2=2).real.sum()
    assert_same_gradients(law.mean.real.sum() + law.variance.sum(), total, [x])
    law = posterior.predict(x)
    leaves = list(case.prior.parameters())
    assert_same_gradients(law.mean.real.sum() + law.variance.sum(), total, leaves)


@pytest.mark.parametrize("complex", [False, True])
def test_draws(always, complex):
    case, x = problem("separable", "gaps", n=8, complex=complex), points(8)
    with torch.no_grad():
        assert_draws(in_steps(case).sample(x, 4000), *case.dense.predict(x))


def test_a_changed_prior_is_solved_afresh(always):
    case, x = problem("separable", "complete"), points(3)
    with torch.no_grad():
        posterior = case.prior.condition(case.data.take(torch.arange(19)))
        posterior = posterior.given(case.data.take(torch.tensor([19])))
        case.prior.kernel.base_kernel.lengthscale = 0.1
        assert_close(posterior.predict(x).mean, case.prior.condition(case.data).predict(x).mean)


def test_a_model_reuses_its_factorization_until_the_new_rows_are_many():
    x, y = points(900), normal(900, 2)
    kernel = opgp.kernels.Separable(MaternKernel(), opgp.Covariance(2)).double()
    model = opgp.ExactModel(opgp.Observations(x[:700], y[:700]), kernel)
    assert REUSED not in model.report.reason
    for row in 700, 701:
        model = model.update(x[[row]], y[[row]])
        assert REUSED in model.report.reason
    whole = opgp.ExactModel(
        opgp.Observations(x[:702], y[:702]), kernel, likelihood=model.likelihood
    )
    with torch.no_grad():
        assert_close(model.predict(x[-5:]).covariance, whole.predict(x[-5:]).covariance)
        assert_close(model.loo().mean, whole.loo().mean)
    assert REUSED not in model.update(x[702:], y[702:]).report.reason
