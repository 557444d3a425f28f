import pytest
import scipy.linalg
import torch
from gpytorch.kernels import RBFKernel

from opgp import dilation, kernels
from opgp.dilation import Element, HypothesisError
from tests.catalogue import normal, points, positive, scalar
from tests.reference import assert_close, kron
from tests.tables import Table, blockwise, exact, random_gram, sites

TOLERANCE = 1e-9


def ordered(rank1=None, rank2=None):
    small = random_gram(8, rank1)
    large = small + random_gram(8, rank2)
    return small, large, dilation.radon_nikodym(Table(small, 2), Table(large, 2), sites(4))


@pytest.mark.parametrize("ranks", [(None, None), (3, None), (3, 2), (0, 4), (4, 0)])
def test_the_derivative_and_its_root(ranks):
    small, large, derivative = ordered(*ranks)
    v, phi, root = (
        m.to_dense() for m in (derivative.dilation.V, derivative.operator, derivative.root)
    )
    assert_close(v.mH @ v, large, TOLERANCE)
    assert (v.mH @ phi @ v - small).abs().max() < TOLERANCE * large.abs().max()
    assert_close(root @ root, phi, TOLERANCE)
    assert 0 <= derivative.eigenvalues.min() <= derivative.eigenvalues.max() <= 1
    if ranks[1] is None:
        assert_close(derivative.eigenvalues, scipy.linalg.eigvalsh(small, large), TOLERANCE)


def test_separable_kernels_match_the_dense_answer():
    (base, k), (other, h), x = scalar(0.5), scalar(1.5), points(5)
    b1 = positive(3, complex=True)
    b2 = b1 + positive(3, complex=True)
    derivative = dilation.radon_nikodym(
        kernels.Separable(base, b1), kernels.Separable(base + other, b2), x
    )
    small, large = kron(k(x, x), b1).detach(), kron(k(x, x) + h(x, x), b2).detach()
    assert_close(derivative.eigenvalues, scipy.linalg.eigvalsh(small, large), TOLERANCE)
    factor = (derivative.root @ derivative.dilation.V).to_dense()
    assert_close(factor.mH @ factor, small, TOLERANCE)


def test_a_large_separable_derivative_stays_factored():
    """The Gram matrices would take 33 GB each, and their spectra decay to rounding."""
    coupling, x = positive(64), points(1000)
    small = kernels.Separable(RBFKernel(), coupling)
    derivative = dilation.radon_nikodym(
        small, small + kernels.Separable(RBFKernel(), 3 * coupling), x
    )
    assert_close(derivative.eigenvalues, torch.full_like(derivative.eigenvalues, 0.25), 1e-2)
    assert not dilation.is_below(1.01 * small, small, x)
    assert dilation.is_below(small, small, x)


def test_the_smaller_space_lies_in_the_larger():
    small, _, derivative = ordered(3, None)
    f = Element(Table(small, 2), sites(4), normal(4, 2, complex=True))
    v = derivative.dilation
    assert_close(v.element(v.coordinates(f))(sites(4)), f(sites(4)), TOLERANCE)
    assert v.coordinates(f).norm() <= f.norm()
    # As functions, K1(·, t) = Φ K2(·, t), with no root.
    section = v.element(derivative.operator @ v.at(1)[:, 0])(sites(4))
    assert_close(section.flatten(), small[:, 2], TOLERANCE)


def test_the_order_is_checked_first():
    first, second = Table(torch.diag(exact([1, 0]))), Table(torch.diag(exact([0, 1])))
    with pytest.raises(HypothesisError, match=r"not below.*where it has none"):
        dilation.radon_nikodym(first, second, sites(2))
    with pytest.raises(HypothesisError, match=r"not below.*1\.5 times"):
        dilation.radon_nikodym(1.5 * first, first, sites(2))


def test_with_default_witnesses_the_transfer_function_is_the_root():
    _, _, derivative = ordered()
    r = derivative.realize(normal(2, 2, complex=True))
    for i in range(4):
        assert_close(r.transfer(i).to_dense(), derivative.root.to_dense(), TOLERANCE)


def test_other_witnesses_give_the_restricted_and_the_constant_identity():
    small, large, derivative = ordered()
    transform, shared = normal(2, 2, complex=True), random_gram(8)
    back = blockwise(transform.inverse(), 4)
    l1, l2 = (Table(back.mH @ gram @ back + shared, 2) for gram in (small, large))
    r, root = derivative.realize(transform, l1 - l2), derivative.root.to_dense()
    assert_close(r.transfer(2) @ r.k2.at(2), root @ r.k2.at(2), TOLERANCE)
    assert not torch.allclose(r.transfer(2).to_dense(), root, atol=1e-3)
    a, b, c, d = (block.to_dense() for block in (r.A, r.B, r.C, r.D))
    m = r.l1.dense() @ r.l2.dense().inverse()
    assert_close(a + b @ m @ torch.linalg.solve(torch.eye(8) - d @ m, c), root, TOLERANCE)

    independent = dilation.realize(Table(small, 2) - Table(large, 2), l1 - l2, transform, sites(4))
    assert not torch.allclose(independent.transfer(2) @ r.k2.at(2), root @ r.k2.at(2), atol=1e-3)


def test_with_square_delta_the_transfer_function_is_the_root():
    v = normal(2, 8, complex=True)
    share = positive(2, complex=True)
    share = share / (2 * share.trace())
    k1, k2 = Table(v.mH @ share @ v, 2), Table(v.mH @ v, 2)
    derivative = dilation.radon_nikodym(k1, k2, sites(4))
    r = derivative.realize(1, k1 - k2)
    assert r.delta(0).shape == (2, 2)
    assert_close(r.transfer(3).to_dense(), derivative.root.to_dense(), TOLERANCE)


def test_the_transfer_function_varies_where_the_root_does_not():
    k1, k2 = Table(torch.eye(2) / 4), Table(torch.eye(2))
    derivative = dilation.radon_nikodym(k1, k2, sites(2))
    r = derivative.realize(1, k1 - k2)
    assert_close(derivative.root.to_dense(), torch.eye(2) / 2, TOLERANCE)
    for i, expected in enumerate([[0.5, 0.4], [0.4, 0.5]]):
        v = r.k2.dense()
        assert_close(v.mH @ r.transfer(i).to_dense() @ v, torch.diag(exact(expected)), TOLERANCE)
