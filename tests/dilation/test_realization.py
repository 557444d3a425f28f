import random

import pytest
import torch
from gpytorch.kernels import RBFKernel

import opgp
from opgp import dilation, kernels
from opgp.dilation import HypothesisError
from tests.catalogue import KERNELS, normal, points, positive
from tests.reference import assert_close, assert_draws
from tests.tables import Table, blockwise, exact, random_gram, sites

TOLERANCE = 1e-9


def random_pair(seed, n=4, d=3):
    """K_i = T* L_i T + M, so that K = T* L T, with ranks, shape and rank of T drawn at random."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    e = pick([2, 3, 4])
    rank = pick([0, 1, min(d, e), min(d, e)])
    transform = normal(e, rank, complex=True) @ normal(rank, d, complex=True)
    wide, shared = blockwise(transform, n), random_gram(n * d, pick([None, 5]))
    l1, l2 = random_gram(n * e, pick([None, 0, 2])), random_gram(n * e, pick([None, 7]))
    k1, k2 = (wide.mH @ gram @ wide + shared for gram in (l1, l2))
    signed = Table(k1, d) - Table(k2, d), Table(l1, e) - Table(l2, e)
    return dilation.realize(*signed, transform, sites(n)), wide, (k1, k2, l1, l2)


@pytest.mark.parametrize("seed", range(40))
def test_the_identities_of_a_realization(seed):
    r, wide, grams = random_pair(seed)
    k1, k2, l1, l2 = (v.V.to_dense() for v in (r.k1, r.k2, r.l1, r.l2))
    w = r.W.to_dense()
    assert_close(w @ torch.cat([k2, l1 @ wide]), torch.cat([k1, l2 @ wide]), TOLERANCE)
    assert_close(w @ w.mH @ w, w, TOLERANCE)
    rows = [torch.cat([block.to_dense() for block in row], 1) for row in ((r.A, r.B), (r.C, r.D))]
    assert_close(torch.cat(rows), w, TOLERANCE)
    assert r.residual < TOLERANCE
    outputs = []
    for i in range(4):
        assert (r.delta(i) @ r.T - r.C @ r.k2.at(i)).abs().max() < TOLERANCE * k2.abs().max()
        outputs.append(r.transfer(i) @ r.k2.at(i))
        assert torch.linalg.matrix_rank((r.transfer(i) - r.A).to_dense(), atol=1e-9) <= len(r.T)
    assert_close(torch.cat(outputs, 1), k1, TOLERANCE)
    assert r.diagnose().residual.max() < TOLERANCE
    response = r.respond(torch.eye(r.k1.rank)).flatten(1)  # its covariance under white noise
    assert_close(response.T @ response.conj(), grams[0], TOLERANCE)


@pytest.mark.parametrize("seed", range(6))
def test_the_four_processes_are_coupled_in_every_draw(seed):
    r, _, grams = random_pair(seed)
    draws = r.sample(20_000)
    assert_close(draws.k1 + draws.l2 @ r.T.conj(), draws.k2 + draws.l1 @ r.T.conj(), TOLERANCE)
    for values, gram in zip(draws, grams, strict=True):
        assert_draws(values, 0, gram)


def test_a_wrong_pair_is_refused():
    one = Table([[1.0]])
    with pytest.raises(HypothesisError, match=r"K ≠ T\* L T") as caught:
        dilation.realize(2 * one - one, 3 * one - one, 1, sites(1))
    assert caught.value.amount == pytest.approx(1 / 4)


def test_a_missing_left_inverse_is_not_hidden():
    one, zero = Table([[1.0]]), Table([[0.0]])
    r = dilation.realize(one - zero, one - zero, 1, sites(1))
    assert [value.item() for value in r.diagnose()] == pytest.approx([0, 1])
    for use in (lambda: r.transfer(0), lambda: r.respond([[1.0]])):
        with pytest.raises(HypothesisError, match=r"no left inverse at x\[0\]"):
            use()


def test_a_vanishing_delta_is_judged_against_the_scale_of_l2():
    gram = random_gram(6)
    r = dilation.realize(Table(2 * gram, 2), Table(3 * gram, 2) - Table(gram, 2), 1, sites(3))
    assert r.diagnose().smallest_singular_value.max() < 1e-12
    with pytest.raises(HypothesisError, match="no left inverse"):
        r.transfer(1)


def test_the_transfer_function_need_not_contract():
    signed = Table([[9.0]]) - Table([[1.0]])
    assert dilation.realize(signed, signed, 1, sites(1)).transfer(
        0
    ).to_dense().abs().item() == pytest.approx(3)


def test_w_is_tied_to_the_sample_unless_that_spans():
    k1, k2 = (KERNELS["factored"](2, True)[0] for _ in range(2))
    new, transform = points(1), normal(2, 2, complex=True)
    signed = (k1 - k2).congruence(transform), k1 - k2
    r = dilation.realize(*signed, transform, points(30))
    assert_close(r.transfer_at(new) @ r.k2.extend(new)[0], r.k1.extend(new)[0], 1e-7)
    with pytest.raises(HypothesisError, match="outside the span"):
        dilation.realize(*signed, transform, points(2)).transfer_at(new)

    # With exact features, the miss at a new point is the posterior covariance of K2 + T* L1 T.
    x = points(2)

    def stacks(at):
        v1, v2 = ((k.v(at) @ transform).transpose(0, 1).flatten(1) for k in (k1, k2))
        return torch.cat([v2, v1]), torch.cat([v1, v2])

    (old_x, old_y), (new_x, new_y) = stacks(x), stacks(new)
    miss = new_y - old_y @ old_x.pinverse() @ new_x
    shortfall = dilation.dilate((k1 + k2).congruence(transform), x).shortfall(new)[0]
    assert_close(shortfall, miss.mH @ miss, TOLERANCE)


def test_a_fast_decaying_spectrum_still_gives_a_partial_isometry():
    l1, l2 = (kernels.Separable(RBFKernel(), positive(2, complex=True)) for _ in range(2))
    l2.base_kernel.lengthscale, transform = 0.3, normal(2, 2, complex=True)
    r = dilation.realize(
        (l1 - l2).congruence(transform), l1 - l2, transform, torch.linspace(0, 1, 60)
    )
    w = r.W.to_dense()
    assert_close(w @ w.mH @ w, w, 1e-12)
    assert 0 < r.residual < 1e-5
    assert r.k1.rank < 30


def test_signed_kernels_have_an_algebra_and_no_process():
    (k1, g1), (k2, g2), x = KERNELS["separable"](2, True), KERNELS["factored"](2, True), points(3)
    signed = k1 - (k2 - k1) * -2.0 + k2 - (k1 - 3 * k2)
    assert_close(signed.gram(x).to_dense(), 6 * g2(x, x) - 2 * g1(x, x), TOLERANCE)
    assert_close(signed.negative.gram(x).to_dense(), 3 * g1(x, x), TOLERANCE)
    with pytest.raises(ValueError, match="no process"):
        opgp.GaussianProcess(signed)


def test_equivalence_has_witnesses_exactly_when_it_holds():
    x, transform = sites(3), normal(3, 2, complex=True) @ normal(2, 3, complex=True)
    wide, shared = blockwise(transform, 3), random_gram(9)
    g1, g2 = (wide.mH @ random_gram(9) @ wide + shared for _ in range(2))
    l1, l2 = dilation.equivalence(Table(g1, 3), Table(g2, 3), transform, x)
    assert_close(wide.mH @ (l1 - l2).gram(x).to_dense() @ wide, g1 - g2, TOLERANCE)
    assert dilation.is_equivalent(Table(g1, 3), Table(random_gram(9), 3), normal(3, 3), x)
    unit, singular = Table(torch.eye(2), 2), torch.diag(exact([1, 0]))
    assert not dilation.is_equivalent(unit, 2 * unit, singular, sites(1))
    with pytest.raises(HypothesisError, match="not T-equivalent"):
        dilation.equivalence(unit, 2 * unit, singular, sites(1))


def test_maps_point_by_point_need_not_be_one_map():
    k1, k2, x = Table(torch.eye(2)), Table(torch.ones(2, 2)), sites(2)
    r = dilation.realize(k1 - k2, k1 - k2, 1, x)
    assert r.delta(0).abs().item() == pytest.approx(2 / 3)
    assert_close(r.transfer(1) @ r.k2.at(1), r.k1.at(1), TOLERANCE)
    with pytest.raises(HypothesisError, match="No single map"):
        dilation.intertwiner(k1, k2, x)
    assert_close(dilation.intertwiner(k2, k1, x) @ r.k1.dense(), r.k2.dense(), TOLERANCE)
