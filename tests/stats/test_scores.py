import numpy as np
import pytest
import scoringrules
import torch
from gpytorch.kernels import RBFKernel

import opgp
from opgp import kernels, stats
from tests.catalogue import KERNELS, normal, points
from tests.reference import assert_close


def brute(members, outcome, weights, fair):
    weights = weights / weights.sum(-1, keepdim=True)
    pairs = (members[..., None, :] - members[..., None, :, :]).norm(dim=-1)
    spread = (weights[..., None] * pairs * weights[..., None, :]).sum((-2, -1))
    spread = spread / (1 - weights.square().sum(-1)) if fair else spread
    return (weights * (members - outcome[..., None, :]).norm(dim=-1)).sum(-1) - spread / 2


@pytest.mark.parametrize("fair", [False, True])
def test_scores_agree_with_scoringrules(fair):
    members, outcome, name = normal(4, 5, 9, 3), normal(4, 5, 3), "fair" if fair else "nrg"
    x, y, kernel = members.numpy(), outcome.numpy(), RBFKernel().double()
    kernel.lengthscale = 1.0
    options = {"estimator": name, "backend": "numpy"}
    assert_close(
        stats.crps(x[..., 0], y[..., 0], fair=fair),
        scoringrules.crps_ensemble(y[..., 0], x[..., 0], **options),
    )
    assert_close(stats.energy_score(x, y, fair=fair), scoringrules.es_ensemble(y, x, **options))
    if not fair:
        expected = scoringrules.gksuv_ensemble(y[..., 0], x[..., 0], **options)
        assert_close(stats.kernel_score(x[..., :1], y[..., :1], kernel), expected)


@pytest.mark.parametrize("fair", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("complex", [False, True])
def test_weights_repeats_offsets_and_gradients(fair, weighted, complex):
    members, outcome = 1e4 + normal(6, 7, 2, complex=complex), 1e4 + normal(6, 2, complex=complex)
    members[:3, 1] = members[:3, 0]
    weights = torch.rand(6, 7, dtype=torch.float64) if weighted else torch.ones(7).double()
    options, before = {"weights": weights if weighted else None, "fair": fair}, members.clone()
    expected = brute(members, outcome, weights, fair)
    assert_close(stats.energy_score(members, outcome, **options), expected, 1e-10)
    if not complex:
        distance = kernels.DistanceKernel(kernels.distances.Lp(None, 2))
        assert_close(stats.kernel_score(members, outcome, distance, **options), expected)
        scalar = brute(members[..., :1], outcome[..., :1], weights, fair)
        assert_close(stats.crps(members[..., 0], outcome[..., 0], **options), scalar, 1e-10)
        assert torch.autograd.gradcheck(
            lambda x: stats.crps(x, 0.1, **options), normal(6, 7).requires_grad_()
        )
    assert torch.equal(members, before)
    assert torch.autograd.gradcheck(
        lambda x: stats.energy_score(x, outcome - 1e4, **options),
        normal(6, 7, 2, complex=complex).requires_grad_(),
    )
    tied = members.requires_grad_()
    assert (
        torch.autograd.grad(stats.energy_score(tied, outcome, **options).sum(), tied)[0]
        .isfinite()
        .all()
    )


def test_a_score_is_half_an_mmd_and_so_is_its_divergence():
    kernel, x, y = RBFKernel(), normal(6, 2), normal(9, 2)
    assert_close(stats.kernel_score(x, y[0], kernel), stats.mmd2(x, y[:1], kernel=kernel) / 2)
    divergence = (stats.kernel_score(x, y, kernel) - stats.kernel_score(y, y, kernel)).mean()
    assert_close(divergence, stats.mmd2(x, y, kernel=kernel) / 2)
    assert stats.crps([0, 1], 0) == 0.25


def test_the_plug_in_score_is_biased_and_the_fair_one_is_not():
    kernel, members = RBFKernel().double(), normal(100_000, 4, 1)
    kernel.lengthscale = 1.0
    truth = 3**-0.5 / 2 - 2**-0.5 + 1 / 2
    plain, fair = (
        stats.kernel_score(members, [0.0], kernel, fair=f).mean().item() for f in (False, True)
    )
    assert fair == pytest.approx(truth, abs=1e-3)
    assert plain - truth == pytest.approx((1 - 3**-0.5) / 8, abs=1e-3)


@pytest.mark.parametrize("transform", [None, "log"])
def test_scores_take_predictions(transform):
    data = opgp.Observations(points(15), normal(15, 2).exp())
    model = opgp.ExactModel(data, KERNELS["separable"](2, False)[0], transform=transform)
    with torch.no_grad():
        law, y = model.predict(points(5), noisy=True), normal(5, 2).exp()
        gaussian = law.log if transform else law
        reference = scoringrules.crps_lognormal if transform else scoringrules.crps_normal
        assert_close(
            stats.crps(law, y),
            reference(y.numpy(), gaussian.mean.numpy(), gaussian.stddev.numpy(), backend="numpy"),
        )
        members = law.sample(2000).transpose(0, 1)
        assert_close(stats.energy_score(law, y, draws=2000), stats.energy_score(members, y), 0.06)
        assert_close(
            stats.kernel_score(law, y, RBFKernel(), draws=2000),
            stats.kernel_score(members, y, RBFKernel()),
            0.06,
        )
    assert stats.crps(model.predict(points(5)), y).requires_grad


def test_missing_outcomes_and_bad_input():
    assert stats.crps([[0, 1], [0, 1]], [np.nan, 0]).isnan().tolist() == [True, False]
    for call, message in [
        (lambda: stats.crps(np.zeros((3, 5)), np.zeros(5)), "ensemble must have the shape"),
        (lambda: stats.crps([0, np.nan], 0), r"ensemble\[1.* is nan"),
        (lambda: stats.crps([0], 0, fair=True), "at least two members"),
        (
            lambda: stats.energy_score(np.zeros((3, 2)), np.zeros(2), weights=[1, -1, 1]),
            "weights must be",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_absent_members_and_members_that_are_samples():
    assert stats.crps([0, 1, np.nan], 0, weights=[1, 1, 0]) == 0.25
    kernel, members, outcome = kernels.Radial(kernels.distances.Monge()), normal(5, 8), normal(8)
    assert_close(
        stats.kernel_score(members, outcome, kernel),
        stats.mmd2(members, outcome[None], kernel=kernel) / 2,
    )
