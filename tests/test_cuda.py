import copy

import pytest
import torch

import opgp
from tests.catalogue import DATA, KERNELS, normal, points, problem, with_gaps
from tests.reference import assert_close
from tests.solvers.test_exactness import every_solver

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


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
