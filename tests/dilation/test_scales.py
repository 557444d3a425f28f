"""Outputs of very different sizes, offsets and single precision hide nothing and refuse nothing."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import dilation, kernels
from opgp.dilation import Element, HypothesisError
from tests.catalogue import normal
from tests.reference import assert_close, assert_draws
from tests.tables import exact

X = torch.linspace(0, 3, 8, dtype=torch.float64)
K1 = kernels.Separable(MaternKernel(1.5), [[2, 1j], [-1j, 1]])
K2 = kernels.Separable(MaternKernel(0.5), [[1, 0], [0, 3]])


def sized(*variances, nu=1.5):
    return kernels.Separable(MaternKernel(nu), exact(variances).diag())


def test_a_failure_on_a_small_output_is_seen():
    assert not dilation.is_below(sized(1e5, 5e-5), sized(1e5, 1e-5), X)
    assert not dilation.is_below(sized(1e4, 1e-5), sized(1e4, 0), X)
    assert not dilation.is_equivalent(sized(1e6, 1e-4), sized(1e6, 5e-4), exact([1, 0]).diag(), X)
    other = sized(1e6, 1e-4, nu=0.5)
    with pytest.raises(HypothesisError, match="K ≠"):
        dilation.realize(sized(1e6, 1e-4) - other, sized(1e6, 5e-4) - other, 1, X)
    with pytest.raises(HypothesisError, match="No single map"):
        dilation.intertwiner(sized(1e6, 1e-6), sized(1e6, 0), X)
    with pytest.raises(opgp.solvers.NotPositiveDefinite):
        dilation.dilate(sized(1e4, 0) - sized(0, 1e-3), X)
    first, second = (opgp.JointProcess(sized(1e5, v), other, cross=0 * other) for v in (1e-4, 9e-4))
    assert not first.has_conditional_covariance_of(second, X)


def test_a_small_output_keeps_its_accuracy():
    units = exact([1e3, 1e-3])
    k1, k2 = (kernel.congruence(units.diag()) for kernel in (K1, K2))
    plain, scaled = dilation.radon_nikodym(K1, K1 + K2, X), dilation.radon_nikodym(k1, k1 + k2, X)
    assert_close(scaled.eigenvalues, plain.eigenvalues, 1e-9)
    for r in (dilation.realize(k1 - k2, k1 - k2, 1, X), scaled.realize()):
        assert_close(r.transfer(3) @ r.k2.at(3) / units, r.k1.at(3) / units, 1e-9)
        assert_close((r.k1.at(3) / units).mH @ (r.k1.at(3) / units), K1.blocks(X, X)[3, 3], 1e-9)
    kernel, y = sized(1e8, 1e-8), normal(8, 2) * exact([1e4, 1e-4])
    draws = opgp.GaussianProcess(kernel).sample_paths(5000, anchors=X)(X) / exact([1e4, 1e-4])
    assert_draws(draws, 0, sized(1, 1).gram(X).to_dense())
    assert_close(dilation.kaczmarz(kernel, X, y, sweeps=500).function(X)[:, 1], y[:, 1], 1e-6)


def test_a_split_keeps_double_precision_far_from_zero():
    x = X + 1e6
    assert_close(dilation.split(K1 - K2, x).gram(x).to_dense(), (K1 - K2).gram(x).to_dense(), 1e-9)
    with pytest.raises(ValueError, match="not among those"):
        dilation.estimate_kernel(normal(5, 8, 2), X + 1.7e9).gram([1.7e9 + 100])


def test_true_hypotheses_survive_rounding():
    for transform in (exact([[1, 1], [1, 1.0001]]), exact([1e8, 1e-8]).diag()):
        assert dilation.is_equivalent(K1, K2, transform, X)
    v = torch.tensor([1.0, 0.3, 0.7])
    singular = kernels.Separable(MaternKernel(), torch.outer(v, v))
    assert dilation.is_below(singular, singular, X)
    assert opgp.JointProcess(singular, singular + sized(1, 1, 1), cross=singular).existence(X)
    assert dilation.radon_nikodym(K1 + K2, K2 + K1, X).realize([[1, 2j], [0.3, 1]]).residual < 1e-9


def test_elements_of_kernels_that_agree_at_their_points_do_not_add():
    first, second = (Element(kernel, [0.0], [[1.0]]) for kernel in (RBFKernel(), MaternKernel()))
    with pytest.raises(ValueError, match="different kernels"):
        first + second
