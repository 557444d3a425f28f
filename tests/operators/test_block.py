"""Values and structure of the block operator, complex and above GPyTorch's size threshold."""

import pytest
import torch
from linear_operator.operators import DiagLinearOperator

from opgp.linalg.terms import FactoredTerm, SeparableTerm
from tests.catalogue import KERNELS, normal, points, positive
from tests.reference import assert_close, assert_draws, assert_same_gradients, kron


def noisy(name, n=6, d=3, complex=True):
    kernel, gram = KERNELS[name](d, complex)
    x, noise = points(n), positive(d, complex=complex)
    dense = gram(x, x) + kron(torch.eye(n, dtype=torch.float64), noise)
    return kernel.gram(x).add_noise(noise), dense, list(kernel.parameters())


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("n", [6, 270])
def test_complex_methods_conjugate(name, n):
    operator, dense, leaves = noisy(name, n)
    rhs = normal(len(dense), 2, complex=True)
    quadratic, logdet = operator.inv_quad_logdet(rhs, logdet=True, reduce_inv_quad=False)
    solved = torch.linalg.solve(dense, rhs)
    for actual, expected in [
        (operator @ rhs, dense @ rhs),
        (rhs.mH @ operator, rhs.mH @ dense),
        (operator.solve(rhs), solved),
        (quadratic, (rhs.conj() * solved).sum(0).real),
        (logdet, torch.linalg.slogdet(dense)[1]),
        (operator.diagonal(), dense.diagonal()),
    ]:
        assert_close(actual, expected)
        weights = normal(*expected.shape, complex=True)
        assert_same_gradients(
            (weights * actual).real.sum(), (weights * expected).real.sum(), leaves
        )


@pytest.mark.parametrize("name", ["separable", "factored", "subclass"])
def test_complex_algebra(name):
    operator, dense, _ = noisy(name)
    other, transform = normal(18, 18, complex=True), normal(3, 2, complex=True)
    wide = kron(torch.eye(6, dtype=torch.float64), transform)
    for actual, expected in [
        (operator.mH, dense.mH),
        (operator.mT, dense.mT),
        (operator * 2j, dense * 2j),
        (operator * other, dense * other),
        (operator - other, dense - other),
        (operator @ operator, dense @ dense),
        (operator.congruence(transform), wide.mH @ dense @ wide),
        (operator.add_jitter(0.5), dense + 0.5 * torch.eye(18)),
        (operator[2:11, 3:], dense[2:11, 3:]),
        (operator.double(), dense),
        (operator.expand(2, 18, 18).sum(0), 2 * dense),
    ]:
        assert_close(actual.to_dense(), expected)
    assert operator.float().dtype == torch.complex64
    assert_close(operator.eigvalsh(), torch.linalg.eigvalsh(dense))
    assert_draws(operator.zero_mean_mvn_samples(20_000), 0, dense)


@pytest.mark.parametrize(
    "method", ["cholesky", "root_decomposition", "root_inv_decomposition", "eigh", "svd"]
)
def test_complex_methods_that_would_be_wrong_raise(method):
    with pytest.raises(NotImplementedError, match="complex"):
        getattr(noisy("separable")[0], method)()


@pytest.mark.parametrize(
    ("name", "kind"), [("separable", SeparableTerm), ("factored", FactoredTerm)]
)
def test_structure_survives(name, kind):
    operator, dense, _ = noisy(name, complex=False)
    variances = torch.rand(18, dtype=torch.float64)
    for actual, expected in [
        (operator + operator, 2 * dense),
        (3.0 * operator, 3 * dense),
        (operator[3:12, 3:12], dense[3:12, 3:12]),
        (operator[1::3, 1::3], dense[1::3, 1::3]),
        (operator + DiagLinearOperator(variances), dense + variances.diag()),
        (operator.real_form()[::2, ::2], dense),
    ]:
        assert_close(actual.to_dense(), expected)
        assert {type(term) for term in actual.terms} == {kind}


def test_an_operator_factors_again_after_its_values_change():
    kernel, _ = KERNELS["separable"](2, False)
    operator, rhs = kernel.gram(points(5)).add_jitter(0.1).detach(), normal(10)
    operator.solve(rhs)
    operator.terms[0].kernel.mul_(2)
    assert_close(operator.solve(rhs), torch.linalg.solve(operator.to_dense(), rhs))
