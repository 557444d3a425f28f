"""BoTorch's acquisition functions give what they give on a `SingleTaskGP` with the same values."""

import pytest
import torch
from botorch import acquisition as single
from botorch.acquisition import multi_objective as multi
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective import joint_entropy_search, predictive_entropy_search
from botorch.acquisition.multi_objective.utils import compute_sample_box_decomposition
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.models import SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean

import opgp
from opgp.botorch import Model
from tests.catalogue import normal, points
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")

X, CANDIDATES, PENDING, OPTIMA, NEW = (
    torch.quasirandom.SobolEngine(2, True, 0).draw(48, dtype=torch.float64).split([8, 20, 2, 6, 12])
)
Y = torch.stack([(4 * X).sin().sum(1), (3 * X).cos().sum(1)], 1)
WEIGHTS, ORIGIN = torch.tensor([[1.0, -0.5], [-1.0, -1.0]], dtype=torch.float64)
NOISE = pytest.mark.parametrize("known", [False, True], ids=["learned", "known"])
PENDINGS = pytest.mark.parametrize("pending", [None, PENDING], ids=["alone", "pending"])


def twins(d, known):
    """Ours and BoTorch's, with d independent outputs of different variance and noise."""
    scales, noise = torch.tensor([[1.5, 0.7], [0.04, 0.09]], dtype=torch.float64)[:, :d]
    y, variances, batch = Y[:, :d], noise * (0.5 + X[:, :d]), torch.Size([d] * (d > 1))
    bases = [MaternKernel(ard_num_dims=2).double() for _ in range(2)]
    for base in bases:
        base.lengthscale = torch.tensor([0.3, 0.5], dtype=torch.float64)
    learned = None if known else opgp.kernels.Grouped(range(d)).double()
    scaled = ScaleKernel(bases[0], batch_shape=batch).double()
    scaled.outputscale = scales.view(batch)
    likelihood = None if known else GaussianLikelihood(batch_shape=batch).double()
    if not known:
        learned.variances, likelihood.noise = noise, noise.view(*batch, 1)
    given = variances if known else None
    ours = opgp.ExactModel(
        opgp.Observations(X, y, noise=given),
        opgp.kernels.Separable(bases[1], scales.diag()),
        likelihood=opgp.GaussianNoise(learned),
    )
    theirs = SingleTaskGP(X, y, given, likelihood, scaled, ZeroMean(), outcome_transform=None)
    return Model(ours), theirs.eval()


def sampler():
    return SobolQMCNormalSampler(torch.Size([32]), seed=1)


def cells():
    return FastNondominatedPartitioning(ORIGIN, Y)


def front(count):
    """`count` draws of two optima, and their values."""
    values = torch.tensor([[2.2, 0.5], [0.5, 2.2]], dtype=torch.float64)
    return OPTIMA[: 2 * count].view(count, 2, 2), values.expand(count, 2, 2)


def joint_entropy(model, **options):
    sets, fronts = front(2)
    boxes = compute_sample_box_decomposition(fronts)
    build = joint_entropy_search.qLowerBoundMultiObjectiveJointEntropySearch
    return build(model, sets, fronts, boxes, **options)


def noisy(build, *arguments):
    """With a cached root BoTorch's own model would be given other random numbers."""
    fixed = {"prune_baseline": False, "cache_root": False}
    return lambda m, **o: build(m, *arguments, X, sampler(), **fixed, **o)


# Each has its number of outputs, its q and a function of the model.
ANALYTIC = {
    "LogEI": (1, 1, lambda m: single.LogExpectedImprovement(m, 1.5)),
    "PI": (1, 1, lambda m: single.ProbabilityOfImprovement(m, 1.5)),
    "UCB": (1, 1, lambda m: single.UpperConfidenceBound(m, 2.0)),
    "constrained LogEI": (
        2,
        1,
        lambda m: single.analytic.LogConstrainedExpectedImprovement(m, 1.5, 0, {1: (0.0, None)}),
    ),
    "scalarized UCB": (
        2,
        1,
        lambda m: single.UpperConfidenceBound(m, 2.0, ScalarizedPosteriorTransform(WEIGHTS)),
    ),
    "EHVI": (2, 1, lambda m: multi.ExpectedHypervolumeImprovement(m, ORIGIN.tolist(), cells())),
}
WITH_PENDING = {
    "qLogEI": (1, 2, lambda m, **o: single.qLogExpectedImprovement(m, 1.5, sampler(), **o)),
    "qLogNEI": (1, 2, noisy(single.qLogNoisyExpectedImprovement)),
    "qUCB": (1, 2, lambda m, **o: single.qUpperConfidenceBound(m, 2.0, sampler(), **o)),
    "qKG": (1, 4, lambda m, **o: single.qKnowledgeGradient(m, 3, **o)),
    "qMES": (1, 1, lambda m, **o: single.qMaxValueEntropy(m, CANDIDATES, 4, **o)),
    "GIBBON": (1, 1, lambda m, **o: single.qLowerBoundMaxValueEntropy(m, CANDIDATES, **o)),
    "qPES": (1, 2, lambda m, **o: qPredictiveEntropySearch(m, OPTIMA[:2], threshold=0.1, **o)),
    "qLogEHVI": (
        2,
        2,
        lambda m, **o: multi.qLogExpectedHypervolumeImprovement(m, ORIGIN, cells(), sampler(), **o),
    ),
    "qLogNEHVI": (2, 2, noisy(multi.qLogNoisyExpectedHypervolumeImprovement, ORIGIN)),
    "multi-objective qPES": (
        2,
        2,
        lambda m, **o: predictive_entropy_search.qMultiObjectivePredictiveEntropySearch(
            m, front(2)[0], threshold=0.1, **o
        ),
    ),
}


def check(case, known, **options):
    (d, q, build), results = case, []
    for model in twins(d, known):
        torch.manual_seed(0)
        x = NEW[: 3 * q].view(3, q, 2).clone().requires_grad_()
        values = build(model, **options)(x)
        results.append((values, *torch.autograd.grad(values.sum(), x)))
    for ours, theirs in zip(*results, strict=True):
        assert theirs.abs().max() > 1e-4
        assert_close(ours, theirs, 1e-6)


@NOISE
@pytest.mark.parametrize("name", ANALYTIC)
def test_analytic_values_and_gradients(name, known):
    check(ANALYTIC[name], known)


@NOISE
@PENDINGS
@pytest.mark.parametrize("name", WITH_PENDING)
def test_batch_values_and_gradients(name, pending, known):
    check(WITH_PENDING[name], known, X_pending=pending)


@NOISE
@PENDINGS
def test_joint_entropy_search(pending, known):
    """With learned noise, a `SingleTaskGP` applies given noise to its covariance but not its mean.

    So the optima are then taken with the learned noise.
    """
    optima = OPTIMA[:2], torch.tensor([[2.5], [3.0]], dtype=torch.float64)
    case = 1, 2, lambda m, **o: qJointEntropySearch(m, *optima, condition_noiseless=known, **o)
    check(case, known, X_pending=pending)


@PENDINGS
def test_multi_objective_joint_entropy_search(pending):
    """A `SingleTaskGP` with known noise cannot serve it."""
    check((2, 2, joint_entropy), False, X_pending=pending)


@NOISE
def test_integrated_variance(known):
    """A `SingleTaskGP` drops a part of this gradient, so finite differences are the reference."""
    ours, theirs = (
        single.qNegIntegratedPosteriorVariance(model, CANDIDATES, X_pending=PENDING)
        for model in twins(1, known)
    )
    assert_close(ours(NEW.view(6, 2, 2)), theirs(NEW.view(6, 2, 2)), 1e-6)
    assert torch.autograd.gradcheck(ours, NEW[None, :1].clone().requires_grad_())


@NOISE
@pytest.mark.parametrize("d", [1, 2])
def test_conditioned_models_and_their_data(d, known):
    y, noise, results = normal(3, 2, d), 0.01 + points(2)[:, :d].expand(3, 2, d), []
    for model in twins(d, known):
        model.posterior(NEW)
        options = {"noise": noise} if known else {}
        child = model.condition_on_observations(PENDING.expand(3, 2, 2), y, **options)
        law = child.posterior(NEW, observation_noise=True)
        given = model.posterior(PENDING, observation_noise=noise[0])
        data = *model.train_inputs, model.train_targets, *child.train_inputs, child.train_targets
        results.append((law.mean, law.variance, given.variance, *data))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 1e-7)
