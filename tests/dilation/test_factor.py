import pytest
import torch

import opgp
from opgp import dilation, kernels
from opgp.dilation import Element, HypothesisError
from tests.catalogue import KERNELS, normal, points, positive, scalar
from tests.reference import Dense, assert_close, assert_draws
from tests.tables import Table, exact, random_gram, sites

TOLERANCE = 1e-9


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_the_factor_is_minimal_and_reproduces_the_kernel(name, complex):
    (kernel, gram), x = KERNELS[name](3, complex), points(6)
    v, expected = dilation.dilate(kernel, x), gram(x, x).detach()
    assert v.rank == torch.linalg.matrix_rank(expected, rtol=1e-13, hermitian=True)
    assert v.V.shape == (v.rank, 18)
    assert_close((v.V.mH @ v.V).to_dense(), expected, TOLERANCE)
    assert_close(v.at(-5).mH @ v.dense(), expected[3:6], TOLERANCE)
    assert_close(v.V[:, 3:6].to_dense(), v.at(1), TOLERANCE)
    assert_draws(v.sample(20_000), 0, expected)


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_rank_is_revealed(rank):
    gram = random_gram(12, rank)
    v = dilation.dilate(Table(gram, 3), sites(4))
    assert v.rank == rank
    assert_close(v.dense().mH @ v.dense(), gram, TOLERANCE)


def test_an_indefinite_kernel_has_no_dilation():
    with pytest.raises(opgp.solvers.NotPositiveDefinite, match="eigenvalue -1"):
        dilation.dilate(Table([[1, 2], [2, 1]]), sites(2))


def test_a_lazy_map_is_right_on_complex_matrices():
    v = dilation.dilate(Table(random_gram(6), 2), sites(3))
    lazy, dense, rhs = v.V, v.dense(), normal(4, 6, 2, complex=True)
    for actual, expected in [
        (lazy.mT.to_dense(), dense.mT),
        ((2j * lazy - lazy.conj()).mH.to_dense(), (2j * dense - dense.conj()).mH),
        (lazy @ rhs, dense @ rhs),
        (rhs.mH @ lazy, rhs.mH @ dense),
        (lazy.diagonal(), dense.diagonal()),
        (lazy[2], dense[2]),
        ((lazy.mH @ lazy).solve(rhs), torch.linalg.solve(dense.mH @ dense, rhs)),
    ]:
        assert_close(actual, expected, TOLERANCE)


def test_at_a_new_point_only_a_projection_is_known():
    (kernel, gram), x, new = KERNELS["separable"](2, True), points(5), points(3)
    v = dilation.dilate(kernel, x)
    posterior = Dense(gram, x, normal(5, 2, complex=True)).predict(new)[1]
    assert_close(v.shortfall(new), posterior.diagonal(dim1=0, dim2=2).movedim(-1, 0), TOLERANCE)
    assert_close(v.extend(new, project=True)[0].mH @ v.at(2), gram(new[:1], x[2:3]), TOLERANCE)
    assert_close(v.extend(x)[3], v.at(3), TOLERANCE)
    with pytest.raises(HypothesisError, match="outside the span") as caught:
        v.extend(new)
    assert caught.value.amount > 1e-3


@pytest.mark.parametrize("name", ["separable", "coregionalization"])
def test_truncation_reports_the_variance_left_out(name):
    (kernel, gram), x = KERNELS[name](3, True), points(8)
    values, vectors = torch.linalg.eigh(gram(x, x).detach())
    v = dilation.dilate(kernel, x, rank=7)
    omitted = (vectors.abs().square() * values)[:, :-7].sum(1)
    assert_close(v.omitted_variance.flatten(), omitted, TOLERANCE)
    assert v.omitted_fraction == pytest.approx(omitted.sum() / values.sum())
    assert dilation.dilate(kernel, x, tolerance=0.01).rank == (values > 0.01 * values[-1]).sum()


def test_a_real_kernel_may_give_circular_draws():
    (kernel, gram), x = KERNELS["separable"](2, False), points(3)
    draws = dilation.dilate(kernel, x, complex=True).sample(20_000)
    assert draws.is_complex()
    assert_draws(draws, 0, gram(x, x))


def test_circular_draws_obey_the_schur_formula():
    """With real Z, W2 = (Z1 + i Z2)/√2 would reveal W1 = Z1 and leave it no variance."""
    factor = torch.tensor([[1, 0], [1, 1j]], dtype=torch.complex128) * exact([[1], [0.5**0.5]])
    draws = dilation.dilate(Table(factor @ factor.mH), sites(2)).sample(40_000)[..., 0]
    regressors = torch.view_as_real(draws[:, 1].contiguous()).to(torch.complex128)
    fitted = regressors @ torch.linalg.lstsq(regressors, draws[:, :1]).solution
    assert (draws[:, :1] - fitted).abs().square().mean() == pytest.approx(0.5, abs=0.02)


def test_the_mean_squared_norm_of_a_draw_is_the_trace():
    (kernel, gram), x = KERNELS["separable"](4, True), points(1)
    draws = dilation.dilate(kernel, x).sample(40_000)
    assert_close(draws.abs().square().sum((1, 2)).mean(), gram(x, x).trace().real, 0.02)


def test_projections_and_their_chains():
    gram = random_gram(8)
    v, b = dilation.dilate(Table(gram, 2), sites(4)), normal(2, complex=True)

    def block(i, j):
        return gram[2 * i : 2 * i + 2, 2 * j : 2 * j + 2]

    def q(i):
        return v.at(i) @ v.at(i).mH

    assert_close(q(0) @ q(1) @ v.at(2) @ b, v.at(0) @ block(0, 1) @ block(1, 2) @ b, TOLERANCE)
    assert not torch.allclose(q(0) @ q(0), q(0))
    p = v.projection(0).to_dense()
    assert_close(p @ p, p, TOLERANCE)
    assert_close(p.mH, p, TOLERANCE)
    chain = block(0, 0).inverse() @ block(0, 1) @ block(1, 1).inverse() @ block(1, 2) @ b
    assert_close(v.projection(0) @ v.projection(1) @ (v.at(2) @ b), v.at(0) @ chain, TOLERANCE)


def test_kaczmarz_converges_and_splits_the_norm():
    gram, y = random_gram(8) + 3 * torch.eye(8), normal(4, 2, complex=True)
    kernel, x = Table(gram, 2), sites(4)
    solution = Element(kernel, x, torch.linalg.solve(gram, y.flatten()).view(4, 2))
    early, late = (dilation.kaczmarz(kernel, x, y, sweeps=sweeps) for sweeps in (2, 200))
    assert_close(late.function.coefficients, solution.coefficients, TOLERANCE)
    assert late.residual < TOLERANCE < early.residual
    parts = early.steps.square().sum() + (solution - early.function).norm() ** 2
    assert_close(parts, solution.norm() ** 2, TOLERANCE)


def test_kaczmarz_divides_by_the_diagonal_block():
    result = dilation.kaczmarz(Table([[3.0]]), sites(1), [[6.0]], sweeps=5)
    assert_close(result.function.coefficients, [[2.0]], TOLERANCE)


def test_elements_reproduce_and_the_basis_is_orthonormal():
    (kernel, gram), x, t = KERNELS["separable"](2, True), points(4), points(1)
    c, b = normal(4, 2, complex=True), normal(1, 2, complex=True)
    f, v = Element(kernel, x, c), dilation.dilate(kernel, x)
    assert_close(f(t).flatten(), gram(t, x) @ c.flatten(), TOLERANCE)
    assert_close(Element(kernel, t, b).inner(f), f(t, b)[0], TOLERANCE)
    assert_close(f(t, 1j * b), -1j * f(t, b), TOLERANCE)
    assert_close(f.norm() ** 2, (c.flatten().conj() @ gram(x, x) @ c.flatten()).real, TOLERANCE)
    basis = [v.basis(i) for i in range(v.rank)]
    inner = torch.stack([torch.stack([g.inner(h) for h in basis]) for g in basis])
    assert_close(inner, torch.eye(8), TOLERANCE)
    assert_close(v.element(v.coordinates(f))(t), f(t), TOLERANCE)
    assert_close(
        (f + 2j * Element(kernel, t, b))(x), f(x) + 2j * (gram(x, t) @ b[0]).view(4, 2), TOLERANCE
    )
    with pytest.raises(ValueError, match="different kernels"):
        f.inner(Element(2 * kernel, t, b))


@pytest.mark.parametrize("complex", [False, True])
def test_the_induced_kernel(complex):
    (kernel, gram), x, a = (
        KERNELS["coregionalization"](3, complex),
        points(5),
        normal(5, 3, complex=complex),
    )
    induced = dilation.InducedKernel(kernel, 3, complex=complex)
    pairs, read = induced.pairs(x, a), torch.block_diag(*a.conj())
    expected = read @ gram(x, x) @ read.mH
    assert_close(induced.gram(pairs).to_dense(), expected, TOLERANCE)
    assert_close(induced(pairs, diag=True), induced(pairs).to_dense().diagonal(), TOLERANCE)
    y = normal(5, complex=complex)
    density = opgp.GaussianProcess(induced).log_prob(opgp.Observations(pairs, y, noise=0.1))
    assert_close(density, Dense(gram, x, y, directions=a, noise=0.1).log_prob(), TOLERANCE)


def test_a_large_separable_dilation_stays_factored():
    """Its Gram matrix would take 33 GB."""
    (base, k), coupling, x = scalar(0.5), positive(64), points(1000)
    v = dilation.dilate(kernels.Separable(base, coupling) + kernels.Separable(base, coupling), x)
    assert v.rank == 64_000
    assert_close(v.at(3).mH @ v.at(7), 2 * k(x[3:4], x[7:8]) * coupling, TOLERANCE)
    assert v.sample(2).shape == (2, 1000, 64)


def test_the_kernel_is_estimated_from_draws():
    (kernel, gram), x = KERNELS["factored"](2, True), points(4)
    process = opgp.GaussianProcess(kernel, mean=5.0)
    draws = process.sample(x, 30_000).detach()
    estimate = dilation.estimate_kernel(draws, x)
    assert_close(estimate.gram(x).to_dense(), draws.flatten(1).T.cov(), TOLERANCE)
    assert_close(
        dilation.estimate_kernel(process.sample_paths(30_000)).gram(x).to_dense(), gram(x, x), 0.04
    )
    with pytest.raises(ValueError, match="not among those"):
        estimate.gram(points(1))


def test_splitting_an_indefinite_kernel():
    gram = random_gram(8, 3) - random_gram(8, 2)
    signed, x = dilation.split(Table(gram, 2), sites(4)), sites(4)
    positive_part, negative_part = (
        k.gram(x).to_dense() for k in (signed.positive, signed.negative)
    )
    values, vectors = torch.linalg.eigh(gram)
    assert_close(positive_part, (vectors * values.clamp_min(0)) @ vectors.mH, TOLERANCE)
    assert_close(positive_part - negative_part, gram, TOLERANCE)
    assert dilation.dilate(dilation.split(Table(random_gram(4)), x).negative, x).rank == 0
