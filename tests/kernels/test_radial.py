"""Profiles, and kernels on functions and measures, with the counterexamples that shape them."""

import copy
import itertools
import math
import pickle

import numpy as np
import ot
import pytest
import torch
from gpytorch.kernels import (
    ConstantKernel,
    Kernel,
    MaternKernel,
    RBFKernel,
    ScaleKernel,
    SpectralMixtureKernel,
)
from scipy import integrate, special, stats
from torch.distributions import MultivariateNormal, Normal

import opgp
from opgp import kernels
from opgp.kernels import Bag, Radial, distances, profiles
from opgp.testing import check_kernel
from tests.catalogue import normal, points
from tests.reference import assert_close, assert_same_gradients, matern
from tests.tables import exact

GRID = torch.linspace(0, 1, 9, dtype=torch.float64) ** 2
T = exact([0.05, 0.7, 3.0])

PROFILES = {
    "Gaussian": profiles.Gaussian,
    "Laplace": profiles.Laplace,
    "powered": profiles.PoweredExponential,
    "rational": profiles.RationalQuadratic,
    "Cauchy": profiles.Cauchy,
    "Matérn": lambda: profiles.Matern(0.8),
    "mixture": lambda: profiles.Mixture(
        profiles.Laplace(), profiles.Matern() * profiles.Gaussian()
    ),
}


def bags(p=2, sizes=(3, 7, 1, 5)):
    return [Bag(normal(m, p), 0.1 + torch.rand(m)) for m in sizes]


def gaussians(p=2):
    return [MultivariateNormal(normal(p), (1 + i) * torch.eye(p).double() + 0.5) for i in range(4)]


def curves():
    return normal(5, 9)


DISTANCES = {
    "Hilbert": (lambda: distances.Hilbert(GRID), curves),
    "derivative": (lambda: distances.Derivative(GRID, 2), lambda: curves().cumsum(1) / 100),
    "covariance form": (lambda: distances.CovarianceForm(GRID, MaternKernel(0.5)), curves),
    "L1": (lambda: distances.Lp(GRID, 1), curves),
    "L1.5": (lambda: distances.Lp(GRID, 1.5, exponent=1.5), curves),
    "L2": (lambda: distances.Lp(GRID, 2), curves),
    "metric": (lambda: distances.Metric(lambda a, b: torch.cdist(a, b, p=1).sqrt()), curves),
    "embedding": (lambda: distances.Embedding(torch.nn.Linear(9, 3)), curves),
    "mean embedding": (lambda: distances.MeanEmbedding(RBFKernel(ard_num_dims=2)), bags),
    "Matérn embedding": (lambda: distances.MeanEmbedding(MaternKernel()), bags),
    "embedded Gaussians": (
        lambda: distances.MeanEmbedding(RBFKernel()),
        lambda: gaussians() + bags(),
    ),
    "Fourier": (lambda: distances.Fourier([[2, 1], [1, 3]]), bags),
    "few frequencies": (lambda: distances.Fourier(frequencies=normal(4, 2)), gaussians),
    "Monge": (distances.Monge, lambda: bags(1)),
    "Monge in the plane": (lambda: distances.Monge(16), bags),
    "stationary": (
        distances.StationaryKernels,
        lambda: [RBFKernel(), MaternKernel(), MaternKernel(0.5)],
    ),
    "radial": (distances.RadialProfiles, lambda: [Bag(torch.rand(m)) for m in (1, 2, 4)]),
}


def squares(distance, x, other=None):
    rows = distance.encode(x).double()
    return distance.double().matrix(
        rows, rows if other is None else distance.encode(other).double()
    )


def lowest(matrix):
    return torch.linalg.eigvalsh(matrix)[0].item()


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("distance", DISTANCES)
def test_every_distance_combines_with_every_profile(distance, profile):
    build, sample = DISTANCES[distance]
    kernel, x = Radial(build(), PROFILES[profile]()).double(), sample()
    check_kernel(kernels.Separable(kernel, torch.eye(2)), x, trials=1)
    assert lowest(kernel(x).to_dense()) > 0
    assert kernel.characteristic.answer in ("yes", "no", "unknown")


@pytest.mark.parametrize("profile", PROFILES)
def test_gradients_in_the_inputs_are_finite_at_distance_zero(profile):
    x = curves()[[0, 1, 1]].requires_grad_()
    for distance in (distances.Hilbert(GRID), distances.Lp(GRID, 1.5), distances.Lp(GRID, 2)):
        (gradient,) = torch.autograd.grad(
            Radial(distance, PROFILES[profile]())(x).to_dense().sum(), x
        )
        assert gradient.isfinite().all()
        assert gradient.any()


def test_each_profile_is_a_laplace_transform():
    def expectation(law):
        return [law.expect(lambda x, t=t: np.exp(-x * t), epsabs=1e-11) for t in T.tolist()]

    assert_close(profiles.Laplace()(T), expectation(stats.invgamma(0.5, scale=0.25)), 1e-6)
    assert_close(profiles.RationalQuadratic(2.5)(T), expectation(stats.gamma(2.5)), 1e-6)
    assert_close(profiles.Matern(1.25)(T), expectation(stats.invgamma(1.25, scale=0.625)), 1e-6)
    rng, a = np.random.default_rng(0), 0.6
    u, e = rng.uniform(0, np.pi, 400_000), rng.exponential(size=400_000)
    stable = np.sin(a * u) * np.sin(u) ** (-1 / a) * (np.sin((1 - a) * u) / e) ** (1 / a - 1)
    mixed = rng.gamma(1.7, size=400_000) ** (1 / a) * stable
    assert_close(profiles.PoweredExponential(a)(T), np.exp(-np.outer(T, stable)).mean(1), 0.004)
    assert_close(profiles.Cauchy(a, 1.7)(T), np.exp(-np.outer(T, mixed)).mean(1), 0.004)
    assert_close(profiles.PoweredExponential(1.0)(T), profiles.Gaussian()(T))


@pytest.mark.parametrize("nu", [0.05, 0.5, 1.0, 2.7, 12.0])
def test_the_matern_profile_matches_the_bessel_function(nu):
    profile, t = profiles.Matern().double(), torch.logspace(-16, 2.5, 300, dtype=torch.float64)
    profile.nu, z = nu, np.sqrt(2 * nu * t.numpy())
    expected = 2 ** (1 - nu) * z**nu * special.kv(nu, z) / special.gamma(nu)
    assert_close(profile(t), expected, 1e-10)
    assert torch.autograd.gradcheck(profile, t[-60::10].clone().requires_grad_())


def test_the_mmd_of_a_mixture_is_the_mixture_of_the_mmds():
    x, y, parts = normal(8, 2), normal(6, 2), (profiles.Gaussian(), profiles.Laplace())
    mixture = profiles.Mixture(*parts, weights=[1, 3], scales=[1, 1])
    values = [
        opgp.stats.mmd2(x, y, kernel=Radial(distances.Hilbert(), p)) for p in (*parts, mixture)
    ]
    assert_close(values[2], (values[0] + 3 * values[1]) / 4, 1e-6)


def test_the_exponent_of_a_profile_stops_at_one():
    t = squares(distances.Hilbert(), [0, 0.5, 1])
    assert lowest((-(t**2)).exp()) == pytest.approx(-0.1573, abs=1e-4)
    with pytest.raises(ValueError, match=r"alpha must lie in \(0, 1\]"):
        profiles.PoweredExponential(2.0)


def test_norms_of_curves_use_the_quadrature_weights():
    t = torch.linspace(0, 1, 801, dtype=torch.float64) ** 2
    pair = torch.stack([t**2, 0 * t])
    for distance, expected in [
        (distances.Hilbert(t), 1 / 5),
        (distances.Derivative(t), 4 / 3),
        (distances.Derivative(t, 2), 4),
        (distances.Lp(t, 1.5), 0.25 ** (1 / 1.5)),
    ]:
        assert squares(distance, pair)[0, 1].item() == pytest.approx(expected, rel=2e-3)


class Brownian(Kernel):
    def forward(self, x1, x2, **params):
        return torch.minimum(x1, x2.mT)


def test_the_covariance_form():
    t = torch.linspace(0, 1, 400, dtype=torch.float64)
    flat = torch.stack([torch.ones(400), torch.zeros(400)])
    assert squares(distances.CovarianceForm(t, Brownian()), flat)[0, 1].item() == pytest.approx(
        1 / 3, abs=1e-5
    )

    grid, base, x = kernels.Grid(GRID), MaternKernel(0.5).double(), curves()
    form = (
        grid.weights[:, None]
        * matern(GRID[:, None], GRID[:, None], base.lengthscale, 0.5)
        * grid.weights
    )
    omega = MultivariateNormal(torch.zeros(9).double(), 2 * form).sample([200_000])
    value = (-squares(distances.CovarianceForm(grid, base), x)[0, 1]).exp()
    assert_close(value, (omega @ (x[0] - x[1])).cos().mean(), 0.005)

    blind = distances.CovarianceForm([0, 1], ConstantKernel())
    assert squares(blind, [[1, -1], [0, 0]])[0, 1] == 0
    assert blind.characteristic.answer == "no"
    assert distances.CovarianceForm(t, RBFKernel()).characteristic.answer == "yes"


def test_combinations_that_are_not_positive_are_refused():
    signs = exact(list(itertools.product([1, -1], repeat=2)))
    eight, square = torch.block_diag(signs, signs), (signs + 1) / 2
    cross = torch.cat([torch.eye(2), -torch.eye(2)]).double()
    for p, expected in [(3, -0.0035), (4, -0.0294), (math.inf, -0.0904)]:
        assert lowest((-0.05 * torch.cdist(eight, eight, p=p)).exp()) == pytest.approx(
            expected, abs=1e-4
        )
        with pytest.raises(ValueError, match=r"not of negative type.*CovarianceForm"):
            distances.Lp(None, p)
    for x, p, expected in [(square, 1, -0.1394), (square, 1.5, -0.0324), (cross, 3, -0.0361)]:
        assert lowest((-0.1 * torch.cdist(x, x, p=p) ** 2).exp()) == pytest.approx(
            expected, abs=1e-4
        )
        with pytest.raises(ValueError, match="CovarianceForm"):
            distances.Lp(None, p, exponent=2)
    with pytest.raises(ValueError, match="not of negative type on x"):
        opgp.fit(
            eight, normal(8), kernel=Radial(distances.Metric(lambda a, b: torch.cdist(a, b, p=4)))
        )


def test_l1_has_no_energy_distance_but_a_characteristic_kernel():
    x, y, l1 = [[0, 0], [1, 1]], [[0, 1], [1, 0]], distances.Lp(None, 1)
    kernel = Radial(l1).double()
    kernel.lengthscale = 1.0
    assert opgp.stats.energy_distance(x, y, distance=l1) == 0
    assert opgp.stats.mmd2(x, y, kernel=kernel).item() == pytest.approx(0.3996, abs=1e-4)
    assert (kernel.characteristic.answer, kernels.DistanceKernel(l1).characteristic.answer) == (
        "yes",
        "no",
    )
    check_kernel(kernels.DistanceKernel(distances.Lp(GRID, 1.5), origin=curves()[:1]), curves())


@pytest.mark.parametrize("nu", [1.5, math.inf])
@pytest.mark.parametrize("sizes", [(3, 7, 1, 5), (2500, 40, 300)])
def test_mean_embeddings_match_a_loop_over_pairs(nu, sizes):
    base = (
        RBFKernel(ard_num_dims=2) if nu == math.inf else MaternKernel(nu, ard_num_dims=2)
    ).double()
    x, other = bags(sizes=sizes), bags(sizes=(4, 9))

    def product(a, b):
        return (
            a.weights.double()
            @ matern(a.points, b.points, base.lengthscale, nu)
            @ b.weights.double()
        )

    for second in (x[1:], other):
        expected = torch.stack(
            [product(a, a) + product(b, b) - 2 * product(a, b) for a in x for b in second]
        )
        actual, weights = (
            squares(distances.MeanEmbedding(base), x, second).flatten(),
            normal(len(expected)),
        )
        assert_close(actual, expected, 1e-10)
        assert_same_gradients(actual @ weights, expected @ weights, [base.raw_lengthscale])


def test_the_mean_embedding_keeps_its_diagonal_terms():
    base, x = RBFKernel().double(), [[0, 1], [0.1, 1.1]]
    base.lengthscale = 1.0
    unbiased = opgp.stats.mmd2(*x, kernel=base, unbiased=True).item()
    assert unbiased == pytest.approx(-0.3885, abs=1e-4)
    assert 1 - math.exp(-unbiased) == pytest.approx(-0.4747, abs=1e-4)
    assert_close(squares(distances.MeanEmbedding(base), x)[0, 1], opgp.stats.mmd2(*x, kernel=base))


def test_the_fourier_distance_by_quadrature():
    omega, weights = np.polynomial.hermite_e.hermegauss(120)
    omega, weights = omega * 2**0.5, weights / weights.sum()
    sample = np.exp(1j * np.outer(omega, [0.2, 1.0, -0.5])).mean(1)
    normals = [
        np.exp(1j * omega * mean - (omega * sd) ** 2 / 2) for mean, sd in [(0.3, 0.5), (1, 0.2)]
    ]
    expected = [weights @ np.abs(normals[0] - other) ** 2 for other in (normals[1], sample)]
    x = [Normal(exact(0.3), exact(0.5)), Normal(exact(1.0), exact(0.2)), np.array([0.2, 1.0, -0.5])]
    assert_close(squares(distances.Fourier(2.0), x)[0, 1:], expected)

    covariance, laws = exact([[2, 1], [1, 3]]), gaussians()
    frequencies = MultivariateNormal(torch.zeros(2).double(), covariance).sample([100_000])
    assert_close(
        squares(distances.Fourier(frequencies=frequencies), laws),
        squares(distances.Fourier(covariance), laws),
        0.03,
    )
    whole = distances.Fourier(frequencies=[1, 2, 3])
    assert squares(whole, [[0.0], [2 * math.pi]])[0, 1] < 1e-28
    assert whole.characteristic.answer == "no"


def test_monge_is_exact_transport_in_one_dimension():
    x = bags(1, (3, 11, 1, 6, 6))
    parts = [
        (b.points[:, 0].numpy(), (b.weights.double() / b.weights.double().sum()).numpy()) for b in x
    ]
    expected = [[ot.emd2_1d(a, b, p, q) for b, q in parts] for a, p in parts]
    assert_close(squares(distances.Monge(), x), np.array(expected), 1e-9)
    assert_close(squares(distances.Monge(), x[:2], x[3:]), np.array(expected)[:2, 3:], 1e-9)
    assert squares(distances.Monge(), [Normal(0.0, 1.0), Normal(3.0, 5.0)])[0, 1] == 25

    pair = [np.array([0, 0.2, 0.8, 1]), np.array([0.1, 0.9])]
    assert squares(distances.Monge(), pair)[0, 1].item() == pytest.approx(0.1**2)
    assert squares(distances.Monge([0.25, 0.75]), pair)[0, 1] < 1e-28


def test_monge_in_the_plane_follows_the_plans_and_is_not_w2():
    reference, x = points(12).numpy(), [normal(m, 2).numpy() for m in (5, 9)]
    maps = [12 * ot.emd([], [], ot.dist(reference, y)) @ y for y in x]
    assert_close(
        squares(distances.Monge(reference), x)[0, 1], ((maps[0] - maps[1]) ** 2).sum(1).mean()
    )

    angles = np.radians([0, 45, 90, 135])
    laws = [np.outer([1, -1], [np.cos(a), np.sin(a)]) for a in angles]
    w2 = exact([[ot.emd2([], [], ot.dist(a, b)) for b in laws] for a in laws])
    assert lowest((-w2 / 2).exp()) == pytest.approx(-0.1243, abs=1e-4)
    assert lowest((-squares(distances.Monge(), laws) / 2).exp()) > 0
    tied = distances.Monge([[0, 0], [0, 1]])
    assert squares(tied, [laws[0], laws[0][::-1]])[0, 1] == 0


def test_kernels_on_kernels_by_quadrature():
    family = [RBFKernel(), ScaleKernel(MaternKernel(1.5)) + RBFKernel(), SpectralMixtureKernel(2)]

    def value(kernel, lag):
        row = kernel.double()(exact([[0.0]]), exact([[0.0], [lag]])).to_dense()[0]
        return (row[1] / row[0]).item()

    actual = squares(distances.StationaryKernels(0.25), [kernel.double() for kernel in family])
    for i in (1, 2):
        gap = integrate.quad(
            lambda h, i=i: (
                (value(family[0], h) - value(family[i], h)) ** 2 * stats.norm.pdf(h, 0, 0.5)
            ),
            0,
            4,
        )
        assert actual[0, i].item() == pytest.approx(2 * gap[0], rel=1e-5)

    pair = [Bag([0.5, 3.0], [0.3, 0.7]), Bag([1.0])]
    gap = integrate.quad(
        lambda t: (
            (0.3 * np.exp(-t / 2) + 0.7 * np.exp(-3 * t) - np.exp(-t)) ** 2 * 2 * np.exp(-2 * t)
        ),
        0,
        40,
    )
    assert squares(distances.RadialProfiles(2.0), pair)[0, 1].item() == pytest.approx(gap[0])


def test_the_family_of_stationary_kernels_is_not_closed():
    """exp(-m² s²/2) has the squared norm (1 + 2m²)^-½, so its limit 0 is no normalised kernel."""
    narrow = [Normal(exact(0.0), exact(m)) for m in (3.0, 1e9)]
    assert squares(distances.StationaryKernels(), narrow)[0, 1].item() == pytest.approx(
        19**-0.5, abs=1e-8
    )


def samples_with_labels(count, rng):
    means, deviations = rng.uniform(-1, 1, count), rng.uniform(0.5, 2, count)
    x = [
        1e3 * rng.normal(m, s, rng.integers(40, 90)) for m, s in zip(means, deviations, strict=True)
    ]
    return x, np.column_stack([means, deviations])


@pytest.mark.parametrize(
    "kernel", [None, Radial(distances.Monge()), Radial(distances.MeanEmbedding(RBFKernel()))]
)
def test_fit_takes_lists_of_bags(kernel):
    rng = np.random.default_rng(0)
    (x, y), (new, truth) = samples_with_labels(40, rng), samples_with_labels(20, rng)
    new[0] = np.tile(new[0], 3)  # longer than any bag seen
    model = opgp.fit(x, y, kernel=kernel)
    law = model.predict(new)
    assert np.sqrt(np.mean((law.mean.numpy() - truth) ** 2)) < 0.22
    assert law.sample(2).shape == (2, 20, 2)
    assert_close(model.predict(new[1:3]).variance, law.variance[1:3])
    assert (model.update(new, truth).predict(new).variance < law.variance).all()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin.predict(new).mean, law.mean)


def test_what_is_constant_is_computed_once_per_fit():
    sizes = []

    def metric(a, b):
        sizes.append(len(a) * len(b))
        return torch.cdist(a, b, p=1)

    x = normal(150, 9)
    model = opgp.fit(x, x[:, :2].sin(), kernel=Radial(distances.Metric(metric), profiles.Cauchy()))
    model.predict(x[:1]).variance.sum()
    assert model.search.steps > 5
    assert sizes.count(150**2) == 2  # once for the fit, and once to check the metric


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([np.zeros(3), np.zeros(0)], r"x\[1\] is an empty sample"),
        ([np.zeros((3, 2)), np.zeros((2, 3))], "different dimensions"),
        ([Bag([0, 1], [1, -1]), np.zeros(2)], r"weights of x\[0\]"),
        ([np.zeros(3), np.array([0, np.nan])], r"x\[1\]\[1\] is nan"),
    ],
)
def test_bad_measures_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        opgp.fit(x, [0, 1])


def test_kernels_on_measures_combine_with_each_other_only():
    x, parts = bags(), [Radial(distances.Monge(16)), Radial(distances.Fourier())]
    product = kernels.as_operator_kernel(parts[0] * parts[1]).gram(x).to_dense()
    assert_close(product, parts[0](x).to_dense() * parts[1](x).to_dense())
    with pytest.raises(TypeError, match="x holds measures"):
        opgp.fit(x, normal(4), kernel=parts[0] + RBFKernel())
    with pytest.raises(TypeError, match=r"pass \[x\]"):
        parts[0].encode(x[0])


@pytest.mark.parametrize(
    "build", [distances.Fourier, lambda: distances.MeanEmbedding(ScaleKernel(RBFKernel()))]
)
def test_distances_between_measures_start_from_the_data(build):
    errors = []
    for seed in range(3):
        x, y = samples_with_labels(50, np.random.default_rng(seed))
        model = opgp.fit(x[:30], y[:30], kernel=Radial(build()), average=False)
        errors.append(np.mean((model.predict(x[30:]).mean.numpy() - y[30:]) ** 2))
    assert np.mean(errors) ** 0.5 < 0.25


@pytest.mark.parametrize("reference", [0, -3, torch.zeros(0, 2)])
def test_monge_needs_a_reference_point(reference):
    with pytest.raises(ValueError, match="reference must be a count of at least 1"):
        distances.Monge(reference)


def test_a_covariance_form_needs_a_grid():
    with pytest.raises(ValueError, match="grid must be a Grid or its nodes"):
        distances.CovarianceForm(None, RBFKernel())
