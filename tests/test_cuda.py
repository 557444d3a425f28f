import copy
import math

import pytest
import torch

import opgp
from opgp.solvers import Inducing, Iterative, StateSpace
from tests import catalogue
from tests.catalogue import DATA, KERNELS, normal, points, problem, with_gaps
from tests.reference import assert_close, matern
from tests.solvers.test_exactness import every_solver

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize(
    ("kernel", "data"),
    [*(("separable", data) for data in DATA), *((kernel, "few gaps") for kernel in KERNELS)],
)
def test_every_solver_on_cuda(kernel, data, complex):
    case, x = problem(kernel, data, n=40, complex=complex), points(30)
    mean, covariance = case.dense.predict(x)
    expected = torch.autograd.grad(case.dense.log_prob(), list(case.prior.parameters()))
    for solver in every_solver(case):
        posterior = copy.deepcopy(case.prior.given(case.data, solver=solver)).cuda()
        prior = opgp.GaussianProcess(posterior.kernel, mean=posterior.mean, complex=complex)
        gradient = torch.autograd.grad(
            prior.log_prob(posterior.data, solver=solver), list(prior.parameters())
        )
        for actual, wanted in zip(gradient, expected, strict=True):
            torch.testing.assert_close(actual.cpu(), wanted)
        law = posterior.predict(x)
        assert_close(law.mean.cpu(), mean)
        assert_close(law.covariance.cpu(), covariance)
        assert law.sample(2).is_cuda


def test_fit_follows_the_data():
    x = points(60)
    y = with_gaps((4 * x).sin() + 0.1 * normal(60, 2))
    model = opgp.fit(x.cuda(), y.cuda())
    assert model.loo().mean.is_cuda
    assert_close(model.fill().mean.cpu(), opgp.fit(x, y).fill().mean, 1e-2)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, math.inf])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_the_fused_product(nu, dtype, tolerance):
    from opgp.linalg.fused import fused_product

    a, b, v = normal(131, 4), normal(45, 4), normal(45, 70)
    found = fused_product(*(tensor.to("cuda", dtype) for tensor in (a, b, v)), nu)
    lengthscale = 1 if nu == math.inf else (2 * nu) ** 0.5
    assert_close(found.cpu(), matern(a, b, lengthscale, nu) @ v, tolerance)


@pytest.mark.parametrize("kernel", ["separable", "coregionalization", "rank one"])
@pytest.mark.parametrize("solver", [StateSpace(), Iterative(tolerance=1e-9), Inducing(40)], ids=str)
def test_the_solvers_for_scale_on_cuda(kernel, solver, monkeypatch):
    monkeypatch.setattr(catalogue, "P", 1)
    case, x = problem(kernel, "gaps", n=40, complex=True), points(5)
    law = copy.deepcopy(case.prior.given(case.data, solver=solver)).cuda().predict(x)
    mean, covariance = case.dense.predict(x)
    assert_close(law.mean.cpu(), mean, 1e-5)
    assert_close(law.covariance.cpu(), covariance, 1e-5)
