"""Conjugate gradients and inducing points, against the dense reference."""

import math

import pytest
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp.solvers import (
    Inducing,
    Iterative,
    NotConverged,
    NotPositiveDefinite,
    inducing,
    products,
    whitened,
)
from tests.catalogue import DATA, KERNELS, normal, points, problem, separable
from tests.reference import assert_close, assert_draws, assert_same_gradients, kron
from tests.solvers.test_exactness import BY_ROW, COMPLEX

CASES = pytest.mark.parametrize(
    ("kernel", "data"),
    [
        *(("separable", data) for data in DATA),
        *((kernel, "gaps") for kernel in KERNELS),
        ("complex base", "complete"),
    ],
)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module in inducing, products, whitened:
        monkeypatch.setattr(module, "tile_size", lambda device: 64)


def check_prediction(case, solver, reference, tolerance):
    x = points(3).requires_grad_()
    law, (mean, covariance) = (
        case.prior.condition(case.data, solver=solver).predict(x),
        reference(x),
    )
    blocks = covariance.diagonal(dim1=0, dim2=2).movedim(-1, 0)
    for actual, expected in [
        (law.mean, mean),
        (law.covariance, covariance),
        (law.point_covariance, blocks),
        (law.variance, blocks.diagonal(dim1=1, dim2=2).real),
    ]:
        assert_close(actual.reshape(expected.shape), expected, tolerance)
        weights = normal(*expected.shape, complex=expected.is_complex())
        totals = ((weights * v.reshape(expected.shape)).real.sum() for v in (actual, expected))
        assert_same_gradients(*totals, [x, *case.leaves], 100 * tolerance)


@COMPLEX
@CASES
def test_iterative_predictions(kernel, data, complex):
    case = problem(kernel, data, n=12, complex=complex)
    check_prediction(case, Iterative(tolerance=1e-11, rank=6), case.dense.predict, 1e-6)


@COMPLEX
@pytest.mark.parametrize("inputs", [False, True])
@pytest.mark.parametrize("data", ["complete", "gaps", "replicates", "many directions"])
def test_iterative_density_and_gradient_within_their_errors(data, inputs, complex):
    case, solver = (
        problem("separable", data, n=11, complex=complex, inputs=inputs),
        Iterative(rank=3, probes=4000),
    )
    density, expected = case.prior.log_prob(case.data, solver=solver), case.dense.log_prob()
    report = case.prior.condition(case.data, solver=solver).report
    assert abs(density - expected) < 4 * report.standard_error + 1e-6 < 0.5
    assert report.residual < 1e-6
    got, wanted = (
        torch.cat([g.flatten() for g in torch.autograd.grad(v, case.leaves)])
        for v in (density, expected)
    )
    assert (got - wanted).norm() < 0.03 * wanted.norm()


def test_the_standard_error_is_that_of_the_estimates():
    case = problem("coregionalization", "complete", n=12)
    seeds = (torch.Generator().manual_seed(seed) for seed in range(40))
    solvers = [Iterative(rank=3, generator=seed) for seed in seeds]
    with torch.no_grad():
        misses = (
            torch.stack([case.prior.log_prob(case.data, solver=s) for s in solvers])
            - case.dense.log_prob()
        )
    errors = torch.tensor(
        [case.prior.condition(case.data, solver=s).report.standard_error for s in solvers]
    )
    assert 0.7 < (misses / errors).square().mean().sqrt() < 1.45


@pytest.mark.parametrize("data", ["complete", "gaps"])
@pytest.mark.parametrize("tolerance", [0.5, 0.05])
def test_variances_are_never_too_small_and_meet_the_tolerance(data, tolerance):
    case, x = problem("separable", data, n=40), points(20)
    law = case.prior.condition(case.data, solver=Iterative(tolerance=tolerance, rank=3)).predict(x)
    exact = case.dense.predict(x)[1].view(60, 60)
    ratios = law.variance.flatten() / exact.diagonal()
    assert ratios.min() >= 1 - 1e-9 and 1 + 1e-6 < ratios.max() <= 1 + tolerance
    assert torch.linalg.eigvalsh(law.covariance.view(60, 60) - exact)[0] > -1e-10


def test_failure_to_converge_raises():
    case = problem("separable", "gaps", n=40)
    with pytest.raises(NotConverged, match="max_iterations"):
        case.prior.condition(case.data, solver=Iterative(rank=1, max_iterations=2))
    with pytest.raises(NotConverged, match="Rounding"):
        case.prior.log_prob(case.data, solver=Iterative(tolerance=1e-19))


def titsias(dense, z, scalar=False):
    """The bound and the prediction, from their definitions.

    With `scalar` the kernel is k ⊗ B, and the weights of the points come from k, so B may be
    singular.
    """
    whole = dense.a @ dense.gram(dense.x, dense.x).to(dense.dtype) @ dense.a.mH
    noise, step = dense.covariance - whole, dense.d if scalar else 1
    inner, right = (dense.gram(z, x).to(dense.dtype)[::step, ::step] for x in (z, dense.x))
    weights = torch.linalg.solve(inner + 1e-10 * inner.diagonal().diag(), right)
    weights = kron(weights, torch.eye(step)) @ dense.a.mH
    low = dense.a @ dense.gram(dense.x, z).to(dense.dtype) @ weights
    covariance, r = low + noise, dense.residual
    exponent = (
        r.conj() @ torch.linalg.solve(covariance, r)
        + torch.linalg.solve(noise, whole - low).trace()
    ).real
    exponent = exponent + torch.linalg.slogdet(covariance)[1]
    bound = -(exponent + len(r) * math.log(math.pi * (1 if dense.complex else 2))) / (
        1 if dense.complex else 2
    )

    def predict(x):
        link = dense.gram(x, z).to(dense.dtype) @ weights
        gain, shape = torch.linalg.solve(covariance, link.mH).mH, (len(x), dense.d)
        return dense.mean(x) + (gain @ r).view(shape), (dense.gram(x, x) - gain @ link.mH).view(
            2 * shape
        )

    return bound, predict


@COMPLEX
@CASES
def test_the_collapsed_bound(kernel, data, complex):
    case = problem(
        kernel,
        data,
        n=16,
        complex=complex,
        inputs=kernel == "separable" and data not in BY_ROW,
    )
    z = points(3).requires_grad_()
    singular = "factored" in kernel or "rank" in kernel  # the reference then loses digits
    bound, predict = titsias(case.dense, z)
    density = case.prior.log_prob(case.data, solver=Inducing(z))
    assert_close(density, bound, 1e-5 if singular else 1e-8)
    assert density <= case.dense.log_prob() + 1e-8
    if not singular:
        assert_same_gradients(density, bound, [z, *case.leaves], 1e-6)
        check_prediction(case, Inducing(z), predict, 1e-7)


@COMPLEX
@pytest.mark.parametrize("data", ["complete", "noise levels", "replicates"])
@pytest.mark.parametrize("kernel", ["separable", "rank one", "complex base", "composed"])
def test_one_separable_term_takes_scalar_features(kernel, data, complex):
    case, z, x = problem(kernel, data, n=16, complex=complex), points(4).requires_grad_(), points(3)
    bound, predict = titsias(case.dense, z, scalar=True)
    density = case.prior.log_prob(case.data, solver=Inducing(z))
    assert_close(density, bound)
    assert_same_gradients(density, bound, [z, *case.leaves], 1e-6)
    check_prediction(case, Inducing(z), predict, 1e-7)
    with torch.no_grad():
        posterior = case.prior.condition(case.data, solver=Inducing(z))
        assert posterior.conditioning().inner.system.shape == (4, 3)
        assert_draws(posterior.sample_paths(3000, anchors=x)(x), *predict(x))
        pairs = torch.stack([predict(pair)[1] for pair in (x[:2], x[1:])])
        assert_close(posterior.predict(torch.stack([x[:2], x[1:]])).covariance, pairs, 1e-7)


@COMPLEX
def test_inducing_gives_each_row_the_gradient_of_its_noise(complex):
    case, z = problem("separable", "noise levels", n=9, complex=complex, inputs=True), points(3)
    case.leaves[-1].register_hook(lambda gradient: (gradient + gradient.mH) / 2)
    bound, predict = titsias(case.dense, z)
    density = case.prior.log_prob(case.data, solver=Inducing(z))
    assert_same_gradients(density, bound, case.leaves, 1e-6)
    check_prediction(case, Inducing(z), predict, 1e-7)


def test_the_estimates_of_inducing_follow_the_structure():
    def cost(d, data):
        case = problem("separable", data, n=300, d=d)
        return Inducing(100).cost(case.prior.problem(case.data))

    assert cost(3, "complete") == cost(3, "noise levels") < 1.1 * cost(1, "complete")
    assert cost(3, "gaps") > 8 * cost(1, "complete")


@pytest.mark.parametrize("kernel", KERNELS)
def test_with_all_points_inducing_is_exact(kernel):
    case = problem(kernel, "long format", n=14)
    density = case.prior.log_prob(case.data, solver=Inducing(1000))
    assert_close(density, case.dense.log_prob(), 1e-6)
    assert_same_gradients(density, case.dense.log_prob(), case.leaves, 1e-3)
    assert case.prior.condition(case.data, solver=Inducing(5)).report.is_bound


@COMPLEX
@pytest.mark.parametrize("solver", [Iterative(rank=4), Inducing(4)], ids=str)
def test_draws_and_paths_have_the_stated_covariance(solver, complex):
    case, x = problem("coregionalization", "gaps", n=15, complex=complex), points(4)
    with torch.no_grad():
        posterior = case.prior.condition(case.data, solver=solver)
        law = posterior.predict(x)
        assert_draws(law.sample(5000), law.mean, law.covariance)
        assert_draws(posterior.sample_paths(3000, anchors=x)(x), law.mean, law.covariance)


@pytest.mark.parametrize("solver", [Iterative(tolerance=1e-9, rank=4), Inducing(100)], ids=str)
def test_noise_kernels_and_conditioning_in_steps(solver):
    prior, noise, x = (
        opgp.GaussianProcess(separable(2, False)[0]),
        separable(2, False, 0.5)[0],
        points(3),
    )
    parts = [
        opgp.Observations(points(9), normal(9, 2), noise=0.1, noise_kernel=noise) for _ in "ab"
    ]
    if isinstance(solver, Iterative):
        parts.append(opgp.Observations(points(4), normal(4, 2), noise=0.2))
    exact = approximate = prior
    for part in parts:
        exact, approximate = exact.condition(part), approximate.condition(part, solver=solver)
    assert_close(approximate.predict(x).mean, exact.predict(x).mean, 1e-6)
    assert_close(approximate.predict(x).variance, exact.predict(x).variance, 1e-6)


@pytest.mark.parametrize("solver", [Iterative(), Inducing(60)], ids=str)
def test_fit(solver, monkeypatch):
    monkeypatch.undo()
    x, new = points(400), points(50)
    y = torch.stack([(4 * x[:, 0]).sin() * x[:, 1], 30 * (3 * x.sum(1)).cos()], 1)
    y = y + normal(400, 2) * torch.tensor([0.1, 3])
    model, exact = (opgp.fit(x, y, kernel=MaternKernel(), solver=s) for s in (solver, None))
    law, wanted = model.predict(new), exact.predict(new)
    assert ((law.mean - wanted.mean).abs() < 0.5 * wanted.stddev).all()
    assert (law.stddev / wanted.stddev).log().abs().max() < 0.2
    assert "Approximate" in str(model)
    assert not law.mean.requires_grad
    with pytest.raises(ValueError, match="exact solver"):
        model.loo()


@pytest.mark.parametrize("solver", [Iterative(), Inducing(3)], ids=str)
def test_zero_noise_is_refused(solver):
    with pytest.raises(NotPositiveDefinite, match="needs noise"):
        opgp.GaussianProcess(MaternKernel()).log_prob(
            opgp.Observations(points(5), normal(5)), solver=solver
        )


@pytest.mark.parametrize("solver", [Iterative(tolerance=1e-9, probes=3000), Inducing(100)], ids=str)
def test_gradients_are_those_of_the_parameters_at_the_time(solver):
    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = (torch.nn.Parameter(torch.ones(()).double()) for _ in "ab")

        def forward(self, x):
            return torch.stack([row * (self.left if row[0] < 0.5 else self.right) for row in x])

    class Density(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.prior = opgp.GaussianProcess(separable(1, False)[0].warp(Routed()))

        def forward(self, solver):
            return self.prior.log_prob(data, solver=solver)

    data, module = opgp.Observations(points(8).sort(0).values, normal(8), noise=0.1), Density()
    values = {k: (v.detach() + 0.3).requires_grad_() for k, v in module.named_parameters()}
    densities = (torch.func.functional_call(module, values, (s,)) for s in (solver, None))
    assert_same_gradients(*densities, list(values.values()), 0.1)


@pytest.mark.parametrize("solver", [None, Iterative(), Inducing(3)], ids=str)
def test_second_derivatives_raise(solver):
    case = problem("separable", "complete", n=5)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(
            case.prior.log_prob(case.data, solver=solver), case.leaves, create_graph=True
        )
