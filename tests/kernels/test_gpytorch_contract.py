"""Our kernels inside GPyTorch: its shipped test base class, and a stock ExactGP."""

import unittest

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.test import base_kernel_test_case as shipped

import opgp
from opgp import kernels
from tests.catalogue import KERNELS, Delayed, normal, points, with_gaps
from tests.reference import Dense, assert_close, assert_same_gradients


class Waves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frequency = torch.nn.Parameter(torch.tensor([1.0, 2.0]))

    def forward(self, x):
        return (x[..., None] * self.frequency).sin()


class TestSeparable(shipped.BaseKernelTestCase, unittest.TestCase):
    complex = False

    def create_kernel_no_ard(self, **kwargs):
        return kernels.Separable(MaternKernel(**kwargs), opgp.Covariance(2, complex=self.complex))

    def create_kernel_ard(self, num_dims, **kwargs):
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **kwargs)


class TestComplexSeparable(TestSeparable):
    complex = True


class TestOuterOptions(shipped.BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return kernels.Separable(RBFKernel(), opgp.Covariance(2), **kwargs)


class TestSum(TestSeparable):
    def create_kernel_no_ard(self, **kwargs):
        second = kernels.Separable(RBFKernel(**kwargs), opgp.Covariance(2, rank=1))
        return 2.0 * super().create_kernel_no_ard(**kwargs) + second


class TestFactored(shipped.BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return kernels.Factored(Waves(), **kwargs)


class TestSubclass(shipped.BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return Delayed(2, **kwargs)


class Stock(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, rank=0):
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(y.shape[1], rank=rank)
        super().__init__(x, y, likelihood.double())
        self.kernel, self.d = kernel, y.shape[1]

    def forward(self, x):
        mean = x.new_zeros(*x.shape[:-1], self.d)
        return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.kernel(x))

    def noise(self):
        return self.likelihood._shaped_noise_covar(torch.Size([1, self.d])).to_dense()


@pytest.mark.parametrize("fast", [True, False], ids=["defaults", "BoTorch's settings"])
@pytest.mark.parametrize("n", [10, 270])
@pytest.mark.parametrize("name", ["separable", "coregionalization", "factored", "subclass"])
def test_a_stock_model_is_exact(name, n, fast):
    kernel, gram = KERNELS[name](3, False)
    x, y, new = points(n), normal(n, 3), points(5)
    model = Stock(x, y, kernel, rank=n % 3)
    dense = Dense(gram, x, y, noise_covariance=model.noise())
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    settings = gpytorch.settings
    with settings.fast_computations(fast, fast, fast), settings.fast_pred_var(not fast):
        density = mll(model(x), y) * y.numel()
        law, batched = model.eval()(new), model(new.expand(2, -1, -1))
    assert_close(density, dense.log_prob())
    assert_same_gradients(density, dense.log_prob(), list(model.parameters()))
    mean, covariance = dense.predict(new)
    assert_close(law.mean, mean)
    assert_close(law.covariance_matrix, covariance.view(15, 15))
    assert_close(batched.variance[1], law.variance)


def test_a_stock_model_predicts_the_right_variance_in_gaps():
    kernel, gram = KERNELS["separable"](3, False)
    x, y, new = points(20), with_gaps(normal(20, 3), 0.4), points(4)
    model = Stock(x, y, ScaleKernel(kernel).double()).eval()
    scaled = Dense(
        lambda a, b: model.kernel.outputscale * gram(a, b), x, y, noise_covariance=model.noise()
    )
    assert_close(model(new).covariance_matrix, scaled.predict(new)[1].view(12, 12))


@pytest.mark.parametrize("name", ["separable", "complex base", "factored", "subclass"])
def test_the_real_form_has_the_complex_density(name):
    kernel, gram = KERNELS[name](2, True)
    x, y = points(7), normal(7, 2, complex=True)
    covariance = kernel(x).evaluate_kernel().add_jitter(0.125)
    law = gpytorch.distributions.MultitaskMultivariateNormal(x.new_zeros(7, 4), covariance)
    density = law.log_prob(torch.view_as_real(y).flatten(1))
    expected = Dense(gram, x, y, noise=0.25).log_prob()
    assert_close(density, expected)
    assert_same_gradients(density, expected, list(kernel.parameters()))
    assert_close(kernel(x, diag=True), kernel(x).to_dense().diagonal())
