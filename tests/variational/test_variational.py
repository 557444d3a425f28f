"""The variational model against dense formulas."""

import copy
import math
import pickle

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.mlls import VariationalELBO
from torch.distributions import Normal, StudentT

import opgp
from opgp import MultiOutputLikelihood, VariationalModel, kernels
from opgp.variational import latent
from tests.catalogue import KERNELS, P, learned, normal, points, positive, scalar, with_gaps
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients

D = 3
DEGENERATE = "rank one", "low-rank mixing", "repeated eigenvalues"  # beyond `dense_law`
both_fields = pytest.mark.parametrize("complex", [False, True])


def trained(name="separable", complex=False, *, d=D, count=4, **options):
    """A model whose inducing values are away from their prior, and its kernel's dense twin."""
    kernel, gram = KERNELS[name](d, complex)
    model = VariationalModel(kernel, points(count), complex=complex, **options)
    for raw in model.variational_parameters():
        raw.data += 0.2 * torch.randn_like(raw)
    return model, gram


def dense_law(model, gram, x):
    """The mean, the covariance and the divergence, from the unwhitened law of the values."""
    values, z = model.variational_strategy.values, model.inducing_points

    def read(raw):
        return raw[..., 0] + 1j * raw[..., 1:].sum(-1)

    def kron(a, b):
        return torch.kron(a.contiguous(), b.contiguous())

    prior, cross, own = (gram(a, b).cdouble() for a, b in ((z, z), (x, z), (x, x)))
    d, roots = len(prior) // len(z), read(values.raw_roots).tril()
    if len(model.kernel.terms(z, z)) == 1 and hasattr(model.kernel.terms(z, z)[0], "coupling"):
        eigenvalues, vectors = torch.linalg.eigh(prior[:d, :d])
        root = vectors * eigenvalues.sqrt() @ vectors.mH
        factor = kron(torch.linalg.cholesky(prior[::d, ::d] / prior[0, 0]), root)
    else:
        factor = torch.linalg.cholesky(prior + 1e-10 * prior.diagonal().diag())
        prior = factor @ factor.mH
    basis = torch.ones(1, 1) if values.raw_basis is None else read(values.raw_basis)
    white = sum(
        kron(r @ r.mH, torch.outer(b, b.conj())) for r, b in zip(roots, basis.T, strict=True)
    )
    mean, covariance = factor @ read(values.raw_mean).flatten(), factor @ white @ factor.mH
    inverse = torch.linalg.inv(prior)
    gain, ratio = cross @ inverse, inverse @ covariance
    divergence = (ratio.trace() + mean.conj() @ inverse @ mean).real - len(z) * d
    divergence = divergence - torch.linalg.slogdet(ratio)[1]
    law = (gain @ mean).view(-1, d), own + gain @ (covariance - prior) @ gain.mH
    law = law[0], law[1].view(len(x), d, len(x), d)
    if values.raw_mean.shape[-1] == 2:
        return *law, divergence
    return law[0].real, law[1].real, divergence / 2


def by_point(covariance):
    return covariance.diagonal(dim1=0, dim2=2).movedim(-1, 0)


def variances(covariance):
    return by_point(covariance).diagonal(dim1=1, dim2=2).real


def dense_rows(y, mean, covariance, noise, expected=True):
    """E log N(y | f, noise) of each row's observed values, or log E N."""
    half, rows = 1 if mean.is_complex() else 0.5, []
    for row, centre, block in zip(y, mean, by_point(covariance), strict=True):
        seen = ~row.isnan()
        error, block, own = (row - centre)[seen], block[seen][:, seen], noise[seen][:, seen]
        own = (own if expected else own + block).to(block.dtype)
        moments = torch.outer(error, error.conj()) + expected * block
        quadratic = torch.linalg.solve(own, moments).trace().real
        rows.append(-half * (quadratic + torch.linalg.slogdet(math.pi / half * own)[1]))
    return torch.stack(rows)


def multitask(d=D, **options):
    likelihood = likelihoods.MultitaskGaussianLikelihood(d, **options).double()
    for raw in likelihood.parameters():
        raw.data += 0.5 * torch.randn_like(raw)
    own = likelihood.task_noise_covar if likelihood.rank else likelihood.task_noises.diag()
    return likelihood, own + likelihood.noise * torch.eye(d)


@both_fields
@pytest.mark.parametrize(
    ("name", "full"),
    [
        *((name, False) for name in KERNELS if name not in DEGENERATE),
        ("separable", True),
    ],
)
def test_the_bound_its_gradients_and_the_predictions(name, full, complex):
    offset = torch.nn.Linear(P, D).double()
    count = 1 if "factored" in name else 4  # so that the reference can invert the kernel
    model, gram = trained(name, complex, count=count, mean=offset, full_covariance=full)
    x, y = points(6).requires_grad_(), with_gaps(normal(6, D, complex=complex), 0.3)
    y[2] = torch.nan
    noise, matrix = learned(D, complex)
    elbo = VariationalELBO(MultiOutputLikelihood(opgp.GaussianNoise(noise)), model, num_data=20)
    mean, covariance, divergence = dense_law(model, gram, x)
    mean = mean + offset(x)
    expected = dense_rows(y, mean, covariance, matrix()).mean() - divergence / 20
    assert_close(bound := elbo(model(x), y), expected, 1e-6)
    assert_same_gradients(bound, expected, [x, *elbo.parameters()], 1e-5)
    prediction = model.predict(x)
    assert_close(prediction.mean, mean, 1e-5)
    assert_close(prediction.covariance, covariance, 1e-5)
    assert_close(prediction.variance, variances(covariance), 1e-5)


def maximise(elbo, x, y):
    optimiser = torch.optim.LBFGS(
        list(elbo.model.variational_parameters()),
        max_iter=300,
        history_size=20,
        tolerance_change=1e-12,
        line_search_fn="strong_wolfe",
    )

    def closure():
        optimiser.zero_grad()
        (loss := -len(x) * elbo(elbo.model(x), y)).backward()
        return loss

    optimiser.step(closure)
    return -closure()


@pytest.mark.parametrize(
    ("name", "complex", "gaps", "full"),
    [
        ("separable", False, 0, False),
        ("separable", True, 0, False),
        ("rank one", True, 0, False),
        ("separable", False, 0.3, True),
        ("subclass", True, 0.3, False),
        ("factored", False, 0.3, False),  # singular on the inducing points
    ],
)
def test_training_reaches_the_exact_answer(name, complex, gaps, full):
    (kernel, gram), (noise, matrix) = KERNELS[name](2, complex), learned(2, complex)
    x, y, new = points(5), with_gaps(normal(5, 2, complex=complex), gaps), points(3)
    noise.matrix = matrix = matrix().detach() + torch.eye(2)
    likelihood = MultiOutputLikelihood(opgp.GaussianNoise(noise))
    model = VariationalModel(
        kernel.requires_grad_(False), x, full_covariance=full, learn_inducing_locations=False
    )
    dense = Dense(gram, x, y, noise_covariance=matrix)
    assert_close(maximise(VariationalELBO(likelihood, model, 5), x, y), dense.log_prob(), 1e-7)
    mean, covariance = dense.predict(new)
    assert_close(model.predict(new).mean, mean, 1e-3)
    assert_close(model.predict(new).covariance, covariance, 1e-3)


def test_with_gaps_blocks_keep_the_exact_mean():
    (kernel, gram), (likelihood, noise) = KERNELS["separable"](2, False), multitask(2)
    x, y = points(5), with_gaps(normal(5, 2), 0.4)
    model, dense = VariationalModel(kernel, x), Dense(gram, x, y, noise_covariance=noise)
    with gpytorch.settings.observation_nan_policy("fill"):
        assert maximise(VariationalELBO(likelihood, model, 5), x, y) < dense.log_prob()
    assert_close(model.predict(x).mean, dense.predict(x)[0], 1e-3)


@pytest.mark.parametrize("policy", ["ignore", "mask", "fill"])
def test_stock_gaussian_likelihoods_without_the_joint_covariance(policy, monkeypatch):
    (model, gram), (likelihood, noise) = trained(), multitask()
    x, y = points(6), with_gaps(normal(6, D), 0 if policy == "ignore" else 0.3)
    mean, covariance, divergence = dense_law(model, gram, x)
    expected = dense_rows(y, mean, covariance, noise).mean() - divergence / 20
    monkeypatch.delattr(opgp.Prediction, "_joint")
    for form in likelihood, MultiOutputLikelihood(likelihood):
        with gpytorch.settings.observation_nan_policy(policy):
            bound = VariationalELBO(form, model, 20)(model(x), y)
        assert_close(bound, expected)
        assert_same_gradients(bound, expected, [*model.parameters(), *form.parameters()], 1e-6)
        assert_close(form(model(x)).variance, variances(covariance) + noise.diagonal())


@both_fields
@pytest.mark.parametrize("kind", ["correlated", "one variance", "known"])
def test_each_kind_of_gaussian_noise(kind, complex):
    """GPyTorch's noise is that of each part of a complex value."""
    (model, gram), options = trained(complex=complex), {}
    x, y = points(6), with_gaps(normal(6, D, complex=complex), 0.3)
    if kind == "correlated" and complex:
        coupling, matrix = learned(D, True)
        base, noise = opgp.GaussianNoise(coupling), matrix()
    elif kind == "correlated":
        base, noise = multitask(rank=2)
    elif kind == "one variance":
        base = likelihoods.GaussianLikelihood().double()
        noise = (1 + complex) * base.noise * torch.eye(D)
    else:
        base, noise = likelihoods.FixedNoiseGaussianLikelihood(torch.ones(50)), positive(D).diag()
        options = {"noise": noise.repeat_interleave(1 + complex).expand(6, -1) / (1 + complex)}
        noise = noise.diag()
    likelihood, (mean, covariance, _) = MultiOutputLikelihood(base), dense_law(model, gram, x)
    for method, expected in (likelihood.expected_log_prob, True), (likelihood.log_marginal, False):
        assert_close(
            method(y, model(x), **options), dense_rows(y, mean, covariance, noise, expected)
        )
    if kind != "known":
        noisy = model.predict(x, likelihood=likelihood)
        assert_close(noisy.point_covariance, by_point(covariance) + noise)


@pytest.mark.parametrize("kind", ["Bernoulli", "Student"])
def test_likelihoods_of_one_value_are_summed_over_the_outputs(kind):
    (model, gram), x = trained(), points(6)
    mean, covariance, divergence = dense_law(model, gram, x)
    grid = torch.linspace(-7, 7, 401, dtype=torch.float64)[:, None, None]
    f, weights = mean + variances(covariance).sqrt() * grid, (-(grid**2) / 2).softmax(0)
    if kind == "Bernoulli":
        base, y = likelihoods.BernoulliLikelihood(), (normal(6, D) > 0).double()
        densities = torch.special.log_ndtr((2 * y - 1) * f)
    else:
        base, y = likelihoods.StudentTLikelihood().double(), normal(6, D)
        densities = StudentT(base.deg_free, f, base.noise.sqrt()).log_prob(y)
    y = with_gaps(y, 0.3)
    expected = ((weights * densities).sum(0) * ~y.isnan()).sum(1).mean() - divergence / 20
    bound = VariationalELBO(MultiOutputLikelihood(base), model, 20)(model(x), y)
    assert_close(bound, expected, 1e-3)
    assert_same_gradients(bound, expected, model.parameters(), 3e-2)  # GPyTorch's quadrature


def test_the_softmax_sees_the_correlations_of_the_outputs():
    """The two logits are equal, so both classes are equally likely in every draw."""
    model = VariationalModel(kernels.Separable(RBFKernel(), torch.ones(2, 2)), points(3))
    base = likelihoods.SoftmaxLikelihood(num_classes=2, mixing_weights=False)
    labels, x = torch.tensor([0, 1, torch.nan]), points(3)
    rows = MultiOutputLikelihood(base).expected_log_prob(labels, model(x))
    assert_close(rows, torch.tensor([-math.log(2), -math.log(2), 0]), 1e-6)
    two = MultiOutputLikelihood(base).log_marginal(labels[:2].long(), model(x[:2]))
    assert_close(two, rows[:2], 1e-6)
    assert VariationalELBO(base, model, 3)(model(x), torch.tensor([0, 1, 1])).shape == ()


def test_a_scalar_kernel_takes_the_likelihoods_of_one_output():
    (kernel, k), x, y = scalar(), points(5), normal(5)
    model, likelihood = VariationalModel(kernel, x), likelihoods.GaussianLikelihood().double()
    dense = Dense(k, x, y, noise=likelihood.noise.detach())
    assert_close(maximise(VariationalELBO(likelihood, model, 5), x, y), dense.log_prob())
    mean, covariance = dense.predict(x)
    assert_close(model.predict(x).mean, mean[:, 0], 1e-4)
    link = mean[:, 0] / (1 + variances(covariance)[:, 0]).sqrt()
    assert_close(likelihoods.BernoulliLikelihood()(model(x)).probs, Normal(0, 1).cdf(link), 1e-4)


@both_fields
@pytest.mark.parametrize(("name", "full"), [("separable", 0), ("separable", 1), ("subclass", 1)])
def test_draws_batches_and_pieces(name, full, complex, monkeypatch):
    (model, gram), x = trained(name, complex, full_covariance=full), points(4)
    mean, covariance, _ = dense_law(model, gram, x)
    assert_draws(model.predict(x).sample(4000), mean, covariance)
    monkeypatch.setattr(latent, "_CHUNK", 1)
    batches = model.predict(x.view(2, 2, P))
    assert_close(batches.mean, mean.view(2, 2, D))
    assert_close(batches.point_covariance, by_point(covariance).view(2, 2, D, D))
    assert_close(batches.covariance[1], covariance[2:, :, 2:])
    assert_draws(batches.sample(4000)[:, 1], mean[2:], covariance[2:, :, 2:])
    assert model.predict(x[:0]).variance.shape == model.predict(x[:0]).sample()[0].shape == (0, D)


@both_fields
@pytest.mark.parametrize("training", [False, True])
def test_gpytorch_sees_the_joint_law(training, complex):
    (model, gram), (noise, matrix) = trained(complex=complex), learned(D, complex)
    x, y = points(4), normal(4, D, complex=complex)
    mean, covariance, _ = dense_law(model, gram, x)
    law = opgp.GaussianNoise(noise)(model.train(training)(x))
    joint = Dense(
        lambda *_: covariance.reshape(4 * D, -1), x, y - mean, noise_covariance=matrix()
    ).log_prob()
    parts = torch.view_as_real(y).flatten(1) if complex else y
    assert_close(law.log_prob(parts), joint)
    assert_same_gradients(law.log_prob(parts), joint, model.parameters(), 1e-6)
    assert_draws(law.rsample(torch.Size([4000])), law.mean, law.covariance_matrix)
    assert_close(law.variance.flatten(), law.covariance_matrix.diagonal())
    assert_close(model(x, prior=True).covariance_matrix, model.kernel(x).to_dense())


@both_fields
@pytest.mark.parametrize("name", ["rank one", "repeated eigenvalues"])
def test_gradients_at_couplings_with_equal_eigenvalues(name, complex):
    (model, _), x, weights = trained(name, complex), points(3), normal(3, D * (1 + complex))
    model.kernel.base_kernel.lengthscale = 0.5
    raw = model.kernel.coupling.raw_factor
    step, before = 1e-3 * torch.randn_like(raw), raw.data.clone()

    def value(shift):
        raw.data = before + shift
        return (weights * (model(x).mean + model(x).variance)).sum()

    slope = (torch.autograd.grad(value(0), raw)[0] * step).sum()
    assert_close(slope, (value(step) - value(-step)) / 2, 1e-3)


def test_a_low_rank_model_is_continuous_where_a_loading_changes_sign():
    (model, _), x, means = trained("rank one"), points(3), []
    for loading in 1e-6, -1e-6:
        model.kernel.coupling.raw_factor.data[0] = loading
        means.append(model.predict(x).mean)
    assert_close(*means, 1e-4)


def test_a_warping_network_is_run_once_for_each_batch():
    """Two passes would have two dropout masks, which give no valid covariance."""
    network, sizes = torch.nn.Sequential(torch.nn.Linear(P, 4), torch.nn.Dropout()), []
    kernel = kernels.Separable(MaternKernel(), opgp.Covariance(D)).warp(network)
    model, x = VariationalModel(kernel, points(4)), points(5)
    network.register_forward_hook(lambda module, inputs, _: sizes.append(len(inputs[0])))
    assert_close(model(x).variance, torch.ones(5, D))
    assert sizes == [9]


def test_a_separable_kernel_keeps_its_structure(monkeypatch):
    (model, _), x, y = trained("composed"), points(6), normal(6, D)
    monkeypatch.setattr(latent, "DenseTerm", None)
    assert VariationalELBO(multitask()[0], model, 6)(model(x), y).isfinite()
    assert model.variational_strategy.values.raw_roots.shape == (D, 4, 4, 1)


def test_measures_of_any_size_are_points_that_stay_fixed():
    kernel = kernels.Radial(kernels.distances.MeanEmbedding(RBFKernel()))
    model, x = VariationalModel(kernel, [points(2), points(3)]), [points(5), points(1)]
    assert not model.inducing_points.requires_grad
    assert_close(model(x).covariance_matrix, kernel(x).to_dense())


@both_fields
def test_copies_snapshots_and_single_precision(complex):
    (model, _), x = trained(complex=complex, mean=[1.0, 2.0, 3.0]), points(4)
    expected, early, law = model.predict(x).covariance, model.predict(x), model.eval()(x)
    variance, mean = model(x).variance, early.mean
    fresh = VariationalModel(KERNELS["separable"](D, complex)[0], points(4))
    fresh.load_state_dict(model.state_dict())
    single = copy.deepcopy(model).float()
    for twin, tolerance in (fresh, 0), (pickle.loads(pickle.dumps(model)), 0), (single, 1e-3):
        assert_close(twin.predict(x).covariance, expected, tolerance)
        assert_close(twin.predict(x).mean, mean, tolerance)
    assert single(x).variance.dtype == torch.float32
    for raw in model.parameters():
        raw.data += 1
    assert_close(early.covariance, expected)
    assert_close(law.variance, variance)


@both_fields
@pytest.mark.parametrize("name", ["separable", "subclass"])
def test_on_cuda(name, complex, cuda):
    (model, _), x = trained(name, complex), points(5)
    y, noise = with_gaps(normal(5, D, complex=complex)), opgp.GaussianNoise(learned(D, complex)[0])
    host = VariationalELBO(MultiOutputLikelihood(noise), model, 20)
    device = copy.deepcopy(host).cuda()
    bounds = host(host.model(x), y), device(device.model(x.cuda()), y.cuda())
    sum(bound.cpu() for bound in bounds).backward()
    for actual, expected in zip(device.parameters(), host.parameters(), strict=True):
        assert_close(actual.grad.cpu(), expected.grad)
    prediction = device.model.predict(x, likelihood=device.likelihood)
    assert prediction.sample(2).is_cuda
    assert_close(prediction.covariance.cpu(), model.predict(x, likelihood=noise).covariance)


def test_bad_input():
    (model, _), x = trained(), points(4)
    gaussian = MultiOutputLikelihood(multitask()[0])
    for error, message, call in [
        (TypeError, "kernel must be", lambda: VariationalModel("rbf", x)),
        (ValueError, r"such as x\[:20\]", lambda: VariationalModel(model.kernel, 20)),
        (ValueError, "is empty", lambda: VariationalModel(model.kernel, x[:0])),
        (ValueError, "must be finite", lambda: VariationalModel(model.kernel, x / 0)),
        (MemoryError, "fewer inducing", lambda: VariationalModel(model.kernel, points(10**6))),
        (ValueError, "x has 1 columns", lambda: model(x[:, :1])),
        (ValueError, "must be finite", lambda: model(x / 0)),
        (TypeError, "Gaussian", lambda: model.predict(x, likelihood=likelihoods.BetaLikelihood())),
        (ValueError, "does not fit", lambda: model.predict(x, likelihood=multitask(2)[0])),
        (TypeError, "one of GPyTorch's", lambda: MultiOutputLikelihood("gaussian")),
        (ValueError, "y is real of shape", lambda: gaussian.log_marginal(normal(4), model(x))),
        (ValueError, "y is complex", lambda: gaussian.log_marginal(1j * normal(4, D), model(x))),
        (ValueError, "is infinite", lambda: gaussian.log_marginal(normal(4, D) / 0, model(x))),
        (NotImplementedError, "training", lambda: model.get_fantasy_model(x, normal(4, D))),
    ]:
        with pytest.raises(error, match=message):
            call()
