"""Each kernel of the catalogue, at random sizes and parameters, against its definition.

A builder takes the numbers of input columns and of outputs, and whether to be complex. It uses
those that its kernel has, and returns a `Case`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import opgp
from opgp import kernels
from opgp.kernels import distances, profiles
from tests.catalogue import normal, positive, with_gaps
from tests.kernels import test_lattice
from tests.reference import Dense, assert_close, kron, matern
from tests.strategies import SEEDS, seeded


class Case(NamedTuple):
    kernel: object
    gram: Callable  # the dense point-major matrix between two lists of points
    points: Callable  # draws n of them


def uniform(*shape, low=0.0, high=1.0):
    return low + (high - low) * torch.rand(shape, dtype=torch.float64)


def rows(p):
    return lambda n: uniform(n, p, high=2.0)


def flat(blocks):
    """From a function with values (n, m, d, d)."""
    return lambda a, b: blocks(a, b).transpose(1, 2).flatten(2).flatten(0, 1)


def pick(*options):
    return options[torch.randint(len(options), ())]


def scalar(p, *smoothness):
    nu, lengths = pick(*(smoothness or (0.5, 1.5, 2.5, math.inf))), uniform(p, low=0.4, high=2)
    kernel = RBFKernel(ard_num_dims=p) if nu == math.inf else MaternKernel(nu, ard_num_dims=p)
    kernel.double().lengthscale = lengths
    return kernel, partial(matern, lengthscale=lengths, nu=nu)


def assigned(coupling, complex):
    coupling.double().matrix = matrix = positive(coupling.d, complex=complex)
    return matrix


def bessel(z, nu):
    """The Matérn correlation, from SciPy's Bessel function."""
    nu, safe = float(nu), z.clamp_min(1e-300).numpy()
    values = 2 ** (1 - nu) / special.gamma(nu) * safe**nu
    return torch.tensor(values * special.kv(nu, z.masked_fill(z == 0, 1).numpy())).where(z > 0, 1)


def potential(p):
    """A kernel, and the covariance of its value and gradient by automatic differentiation."""
    kernel, k = scalar(p, 1.5, 2.5, math.inf)
    curvature = {1.5: 3, 2.5: 5 / 3, math.inf: 1}[k.keywords["nu"]] / k.keywords["lengthscale"] ** 2

    @torch.enable_grad()
    def blocks(a, b):
        lag = (a[:, None] - b).flatten(0, 1).requires_grad_()
        value = k(lag, 0 * lag[:1].detach())
        (slope,) = torch.autograd.grad(value.sum(), lag, create_graph=True)
        bends = [torch.autograd.grad(s.sum(), lag, retain_graph=True)[0] for s in slope.T]
        bend = torch.stack(bends, 1).where(lag.any(1)[:, None, None], -curvature.diag())
        top, rest = torch.cat([value, -slope], 1), torch.cat([slope[..., None], -bend], 2)
        return torch.cat([top[:, None], rest], 1).detach().unflatten(0, (len(a), len(b)))

    return kernel, blocks


def with_gradients(p, d, complex):
    kernel, blocks = potential(p)
    return Case(kernels.WithGradients(kernel), flat(blocks), rows(p))


def curl_free(p, d, complex):
    kernel, blocks = potential(p)
    return Case(kernels.CurlFree(kernel), flat(lambda a, b: blocks(a, b)[..., 1:, 1:]), rows(p))


def divergence_free(p, d, complex):
    """Each pair of axes has a stream function of its own."""
    p = max(p, 2)
    (kernel, blocks), unit = potential(p), torch.eye(p, dtype=torch.float64)
    planes = [torch.outer(unit[i], unit[j]) for i in range(p) for j in range(i)]

    def field(a, b):
        return sum((t - t.T) @ blocks(a, b)[..., 1:, 1:] @ (t.T - t) for t in planes)

    return Case(kernels.DivergenceFree(kernel), flat(field), rows(p))


def helmholtz(p, d, complex):
    first, second = (build(max(p, 2), d, complex) for build in (curl_free, divergence_free))
    kernel = kernels.Helmholtz(first.kernel.potential, second.kernel.potential)
    return Case(kernel, lambda a, b: first.gram(a, b) + second.gram(a, b), first.points)


def entrywise(entry, d):
    """From a function of the lags (n, m, p) and two outputs."""

    def blocks(a, b):
        entries = [entry(a[:, None] - b, i, j) for i in range(d) for j in range(d)]
        return torch.stack(entries, -1).unflatten(-1, (d, d))

    return flat(blocks)


def multivariate_matern(p, d, complex):
    kernel = kernels.MultivariateMatern(d, columns=p, complex=complex).double()
    coupling, stretch = assigned(kernel.coupling, complex), 1.0
    kernel.nu = nu = uniform(d, low=0.3, high=4)
    kernel.lengthscales = lengths = uniform(d, low=0.4, high=2)
    if p > 1:
        kernel.stretch = stretch = uniform(p, low=0.5, high=2)
    rates = 2 * nu / lengths**2

    def mass(i, j):
        return ((nu[i] + nu[j]) / 2).lgamma().exp() / ((rates[i] + rates[j]) / 2) ** (
            (nu[i] + nu[j]) / 2
        )

    def entry(lag, i, j):
        z = (lag / stretch).norm(dim=-1) * ((rates[i] + rates[j]) / 2).sqrt()
        bound = mass(i, j) / (mass(i, i) * mass(j, j)).sqrt()
        return coupling[i, j] * bound * bessel(z, (nu[i] + nu[j]) / 2)

    return Case(kernel, entrywise(entry, d), rows(p))


LINE = torch.linspace(-16, 16, 161, dtype=torch.float64)  # for integrals of Gaussians


def unit_length(values):
    return values / values.norm(dim=-1, keepdim=True)


def convolved(p, d, complex):
    kernel = kernels.Convolved(d, columns=p, complex=complex).double()
    coupling = assigned(kernel.coupling, complex)
    kernel.lengthscales = widths = uniform(d, p, low=0.5, high=2)

    def window(centres, i):
        return unit_length((-(((LINE - centres[..., None]) / widths[i, :, None]) ** 2)).exp())

    def entry(lag, i, j):
        return coupling[i, j] * (window(lag, i) * window(0 * lag, j)).sum(-1).prod(-1)

    return Case(kernel, entrywise(entry, d), rows(p))


def spectral_mixture(p, d, complex):
    kernel = kernels.SpectralMixture(d, 2, columns=p, complex=complex).double()
    couplings = torch.stack([assigned(coupling, True) for coupling in kernel.couplings])
    kernel.lengthscales = widths = uniform(2, d, p, low=0.7, high=2)
    kernel.frequencies = centres = uniform(2, d, p, low=-3, high=3)
    kernel.delays = delays = uniform(2, d, p, low=-0.5, high=0.5)
    roots = unit_length(
        (
            -((widths[..., None] * (LINE - centres[..., None])) ** 2) / 4
            + 1j * LINE * delays[..., None]
        ).exp()
    )

    def entry(lag, i, j):
        waves = (1j * lag[:, :, None, :, None] * LINE).exp()
        value = (roots[:, i] * roots[:, j].conj() * waves).sum(-1).prod(-1) @ couplings[:, i, j]
        return value if complex else value.real

    return Case(kernel, entrywise(entry, d), rows(p))


def orthogonal_mixing(p, d, complex):
    latents, ks = zip(*(scalar(p) for _ in range(max(d - 1, 1))), strict=True)
    kernel = kernels.OrthogonalMixing(latents, d, complex=complex).double()
    kernel.raw_rotation.data.normal_()
    kernel.variances = variances = uniform(len(ks), low=0.2, high=2)
    directions = kernel.directions.detach()
    assert_close(directions.mH @ directions, torch.eye(len(ks)))
    parts = [v * torch.outer(u, u.conj()) for v, u in zip(variances, directions.T, strict=True)]

    def gram(a, b):
        return sum(kron(k(a, b), part) for k, part in zip(ks, parts, strict=True))

    return Case(kernel, gram, rows(p))


def varying_mixing(p, d, complex):
    (base, k), coupling = scalar(p), positive(d, complex=complex)
    mixing = kernels.AffineMixing(p, d).double()
    slopes = mixing.slopes.data.normal_()

    def left(x):
        matrices = torch.eye(d) + torch.einsum("nk,kab->nab", x, slopes)
        return torch.block_diag(*matrices).to(coupling)

    kernel = kernels.VaryingMixing(kernels.Separable(base, coupling), mixing)
    return Case(kernel, lambda a, b: left(a) @ kron(k(a, b), coupling) @ left(b).mH, rows(p))


def views(p, d, complex):
    (base, k), coupling = scalar(2), positive(d, complex=complex)
    columns = torch.randint(-1, p, (d, 2))
    kernel = kernels.Views(base, columns, group=[[0, 1], [1, 0]], coupling=coupling)

    def orbit(x):
        seen = (x[:, columns] * (columns >= 0)).flatten(0, 1)
        return seen, seen.flip(1)

    def gram(a, b):
        return sum(k(s, t) for s in orbit(a) for t in orbit(b)) / 4 * coupling.tile(len(a), len(b))

    return Case(kernel, gram, rows(p))


def lattice(p, d, complex):
    sites, edges = test_lattice.grid(2, 3)
    kernel = kernels.Lattice(sites, edges, radius=1, nu=pick(1.5, 2.5)).double()
    kernel.lengthscale = uniform(4, low=1, high=4)
    kernel.outputscale, kernel.remainder = uniform(2, low=0.1)
    return Case(kernel, partial(test_lattice.reference, kernel, sites, edges), rows(len(edges)))


def separable(base, k, p, d, complex):
    coupling = positive(d, complex=complex)
    return Case(kernels.Separable(base, coupling), lambda a, b: kron(k(a, b), coupling), rows(p))


def nodes(count):
    """Uneven nodes, and their weights in the trapezoidal rule."""
    t = uniform(count, low=0.1).cumsum(0)
    return t, torch.trapezoid(torch.eye(count, dtype=torch.float64), t)


def curve_distance(p):
    """One of the distances between curves at p + 1 nodes, and the same in terms of the lags."""
    (t, weights), order, network = nodes(p + 1), 1 + uniform().item(), torch.nn.Linear(p + 1, 2)
    base, k = scalar(1)
    form = weights[:, None] * k(t[:, None], t[:, None]) * weights
    return pick(
        (distances.Hilbert(t), lambda u: u**2 @ weights),
        (distances.Lp(t, order), lambda u: (u.abs() ** order @ weights) ** (1 / order)),
        (distances.CovarianceForm(t, base), lambda u: (u @ form * u).sum(-1)),
        (distances.Embedding(network.double()), lambda u: (u @ network.weight.T).square().sum(-1)),
    )


def radial(profile, p, d, complex):
    (distance, squares), (alpha, beta) = curve_distance(p), uniform(2, low=0.3, high=0.9).tolist()
    build, phi = profile
    base = kernels.Radial(distance, build()).double()
    for name, value in {"alpha": alpha, "beta": beta, "nu": 4 * beta}.items():
        if hasattr(base.profile, name):
            setattr(base.profile, name, value)
    base.lengthscale = length = uniform(low=0.5, high=2)

    def k(a, b):
        return phi(squares(a[:, None] - b) / length**2, alpha, beta)

    return separable(base, k, p + 1, d, complex)


PROFILES = {
    "Gaussian": (profiles.Gaussian, lambda t, a, b: (-t).exp()),
    "Laplace": (profiles.Laplace, lambda t, a, b: (-t.sqrt()).exp()),
    "powered": (profiles.PoweredExponential, lambda t, a, b: (-(t**a)).exp()),
    "rational": (profiles.RationalQuadratic, lambda t, a, b: (1 + t) ** -b),
    "Cauchy": (profiles.Cauchy, lambda t, a, b: (1 + t**a) ** -b),
    "Matérn": (profiles.Matern, lambda t, a, b: bessel((8 * b * t).sqrt(), 4 * b)),
}


def distance_kernel(p, d, complex):
    (distance, t), origin = curve_distance(p), uniform(1, p + 1)

    def k(a, b):
        return t(a - origin)[:, None] + t(b - origin) - t(a[:, None] - b)

    return separable(kernels.DistanceKernel(distance, origin), k, p + 1, d, complex)


def fading_lines(p, d, complex):
    frequencies, weights = 3 * normal(2, p), uniform(3, low=0.1)
    fading = kernels.Fading(torch.full((p,), 0.5), torch.full((p,), 1.5)).double()
    fading.raw_rate.data.uniform_(-0.3, 0.3)

    def k(a, b):
        left, right = (((1 - x.clamp(0.5, 1.5)) @ fading.rate).exp() for x in (a, b))
        lines = weights[0] + ((a[:, None] - b) @ frequencies.T).cos() @ weights[1:]
        return torch.outer(left, right) * lines / weights.sum()

    return separable(kernels.Lines(frequencies, weights) * fading, k, p, d, complex)


def coupled(name, p, d, complex):
    (base, k), (inner, g), (t, weights) = scalar(p), scalar(1), nodes(d + 1)
    h, first, second = uniform(d + 1), positive(d, complex=complex), positive(2, complex=complex)
    grouped = kernels.Grouped(torch.arange(d + 1) // 2).double()
    grouped.variances = h[: d // 2 + 1]
    coupling, matrix = {
        "Integral": (kernels.Integral(kernels.Grid(t), inner), g(t[:, None], t[:, None])),
        "Multiplication": (kernels.Multiplication(kernels.Grid(t), h), (h / weights).diag()),
        "TensorProduct": (kernels.TensorProduct(first, second), kron(first, second)),
        "Grouped": (grouped, h[torch.arange(d + 1) // 2].diag()),
    }[name]
    return Case(kernels.Separable(base, coupling), lambda a, b: kron(k(a, b), matrix), rows(p))


def on_matrices(name, p, d, complex):
    def contractions(n):
        matrices = normal(n, p, p, complex=complex).to(torch.complex128)
        return 0.7 * matrices / torch.linalg.matrix_norm(matrices, 2)[:, None, None]

    h, kraus = contractions(1)[0], normal(2, p, d, complex=True)

    def series(left, middle, right):
        """Σ_k left^k · middle · right^k."""
        total = middle
        for _ in range(50):
            total = middle + left @ total @ right
        return total

    kernel, value = {
        "CompletelyPositive": (
            kernels.CompletelyPositive(kraus),
            lambda s, t: sum(a.mH @ s.mH @ t @ a for a in kraus),
        ),
        "Resolvent": (kernels.Resolvent(h), lambda s, t: series(h.mH, s.mH @ t, h)),
        "Szego": (kernels.Szego(h), lambda s, t: series((s @ h).mH, torch.eye(p).to(h), t @ h)),
    }[name]
    return Case(kernel, flat(lambda a, b: value(a[:, None], b[None])), contractions)


CATALOGUE = {
    "WithGradients": with_gradients,
    "CurlFree": curl_free,
    "DivergenceFree": divergence_free,
    "Helmholtz": helmholtz,
    "MultivariateMatern": multivariate_matern,
    "Convolved": convolved,
    "SpectralMixture": spectral_mixture,
    "OrthogonalMixing": orthogonal_mixing,
    "VaryingMixing": varying_mixing,
    "Views": views,
    "Lattice": lattice,
    "DistanceKernel": distance_kernel,
    "Lines and Fading": fading_lines,
    **{f"Radial, {name}": partial(radial, profile) for name, profile in PROFILES.items()},
    **{n: partial(coupled, n) for n in ("Integral", "Multiplication", "TensorProduct", "Grouped")},
    **{n: partial(on_matrices, n) for n in ("CompletelyPositive", "Resolvent", "Szego")},
}


@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])
@seeded(8)
@given(SEEDS, st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 2, 6]), st.booleans())
def test_values_and_inference_follow_the_definition(name, complex, seed, p, d, n, repeat):
    torch.manual_seed(seed)
    with torch.no_grad():
        kernel, gram, draw = CATALOGUE[name](p, d, complex)
        x, new = draw(n), draw(3)
        if repeat:
            x[-1], new[0] = x[0], x[0]
        assert_close(kernel.gram(new, x).to_dense(), gram(new, x), 1e-7)
        whole = gram(x, x)
        assert torch.linalg.eigvalsh(whole)[0] >= -1e-10 * whole.abs().max()

        complex = complex or whole.is_complex()
        y = with_gaps(normal(n, len(whole) // n, complex=complex))
        dense = Dense(gram, x, y, noise=0.1, complex=complex)
        prior = opgp.GaussianProcess(kernel, complex=complex)
        data = opgp.Observations(kernel.encode(x), y, noise=0.1)
        assert_close(prior.log_prob(data), dense.log_prob(), 1e-6)
        law, (mean, covariance) = prior.condition(data).predict(new), dense.predict(new)
        assert_close(law.mean.reshape(mean.shape), mean, 1e-6)
        assert_close(law.covariance.reshape(covariance.shape), covariance, 1e-6)
