"""Kernels and kinds of data that feed every solver's tests, each with its dense twin."""

import math
from typing import NamedTuple

import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels
from tests.reference import Dense, kron, matern, season, trend

P = 2


def normal(*shape, complex=False):
    return torch.randn(shape, dtype=torch.complex128 if complex else torch.float64)


def points(n):
    return torch.rand(n, P, dtype=torch.float64)


def positive(*shape, complex=False, rank=None):
    root = normal(*shape, rank or shape[-1] + 2, complex=complex)
    return root @ root.mH / root.shape[-1]


def scalar(nu=2.5):
    kernel = RBFKernel(ard_num_dims=P) if nu == math.inf else MaternKernel(nu, ard_num_dims=P)
    kernel.double().lengthscale = 0.2 + 0.5 * points(1)
    return kernel, lambda a, b: matern(a, b, kernel.lengthscale, nu)


def learned(d, complex, rank=None):
    coupling = opgp.Covariance(d, rank=rank, complex=complex).double()
    coupling.raw_factor.data += 0.5 * torch.randn_like(coupling.raw_factor)

    def matrix():
        raw = coupling.raw_factor
        root = torch.complex(raw[..., 0], raw[..., 1]) if complex else raw[..., 0]
        return root @ root.mH

    return coupling, matrix


def separable(d, complex, nu=2.5, rank=None):
    (base, k), (coupling, b) = scalar(nu), learned(d, complex, rank)
    return kernels.Separable(base, coupling), lambda x1, x2: kron(k(x1, x2), b())


def fixed(matrix, nu=1.5):
    base, k = scalar(nu)
    return kernels.Separable(base, matrix), lambda x1, x2: kron(k(x1, x2), matrix)


def added(*pairs):
    return sum(k for k, _ in pairs), lambda x1, x2: sum(gram(x1, x2) for _, gram in pairs)


def repeated_eigenvalues(d, complex):
    """B = I, learned, and a kernel so short that K is nearly I."""
    base, k = scalar()
    base.lengthscale = 1e-3
    coupling, b = learned(d, complex)
    coupling.matrix = torch.eye(d)
    coupling.raw_factor.data = opgp.Covariance(d, complex=complex).double().raw_factor.data
    return kernels.Separable(base, coupling), lambda x1, x2: kron(k(x1, x2), b())


def shared_coupling(d, complex):
    (first, k1), (second, k2), (coupling, b) = scalar(0.5), scalar(math.inf), learned(d, complex)
    scaled = ScaleKernel(first).double()
    kernel = kernels.Separable(scaled, coupling) + kernels.Separable(second, coupling)
    return kernel, lambda x1, x2: kron(scaled.outputscale * k1(x1, x2) + k2(x1, x2), b())


class Features(torch.nn.Module):
    def __init__(self, d, complex, rank=5):
        super().__init__()
        self.linear, self.d, self.complex = torch.nn.Linear(P, rank * d).double(), d, complex

    def forward(self, x):
        angles = 3 * self.linear(x).unflatten(1, (-1, self.d))
        return torch.exp(1j * angles) if self.complex else angles.sin()


def factored(d, complex):
    v = Features(d, complex)

    def gram(x1, x2):
        blocks = torch.einsum("nra,mrb->namb", v(x1).conj(), v(x2))
        return blocks.reshape(len(x1) * d, len(x2) * d)

    return kernels.Factored(v), gram


class Delayed(kernels.OperatorKernel):
    """A user's kernel: each output is one process, seen with its own delay."""

    def __init__(self, d, complex=False, **kwargs):
        super().__init__(**kwargs)
        self.delays = torch.nn.Parameter(torch.linspace(0, 1, d))
        self.complex = complex

    def blocks(self, x1, x2):
        lag = (x1[:, None] - x2[None])[:, :, None, None] + (self.delays[:, None] - self.delays)[
            ..., None
        ]
        value = 1 / (1 + 4 * lag.square().sum(-1))
        return value * torch.exp(2j * lag[..., 0]) if self.complex else value


def subclass(d, complex):
    kernel = Delayed(d, complex).double()

    def gram(x1, x2):
        a, b = ((x[:, None] + kernel.delays[:, None]).reshape(-1, P) for x in (x1, x2))
        value = 1 / (1 + 4 * (a[:, None] - b).square().sum(-1))
        return value * torch.exp(2j * (a[:, None, 0] - b[:, 0])) if complex else value

    return kernel, gram


class Rotating(MaternKernel):
    """A complex scalar kernel."""

    def forward(self, x1, x2, **params):
        lag = x1[..., :, None, 0] - x2[..., None, :, 0]
        squares = (x1[..., :, None, :] - x2[..., None, :, :]).div(self.lengthscale).square().sum(-1)
        return torch.exp(5j * lag) / (1 + squares)


def complex_base(d, complex):
    if not complex:
        return separable(d, False, nu=0.5)
    base, (coupling, b) = Rotating().double(), learned(d, True)
    return kernels.Separable(base, coupling), lambda x1, x2: kron(base.forward(x1, x2), b())


def composed(d, complex):
    """2 · k · T* K(g(s), g(t)) T."""
    (inner, gram), (other, k) = separable(d + 1, complex), scalar(1.5)
    transform, network = normal(d + 1, d, complex=complex) / 2, torch.nn.Linear(P, P).double()

    def dense(x1, x2):
        left, right = (kron(torch.eye(len(x), dtype=torch.float64), transform) for x in (x1, x2))
        values = left.mH @ gram(network(x1), network(x2)) @ right
        return 2 * values * kron(k(x1, x2), torch.ones(d, d, dtype=torch.float64))

    return 2.0 * inner.warp(network).congruence(transform) * other, dense


def diagonal(d, complex):
    base, k = (Rotating().double(), None) if complex else scalar()
    coupling = kernels.Grouped(torch.arange(d) // 2).double()
    coupling.raw_variances.data.normal_()

    def gram(x1, x2):
        variances = torch.nn.functional.softplus(coupling.raw_variances)[torch.arange(d) // 2]
        return kron((k or base.forward)(x1, x2), variances.diag())

    return kernels.Separable(base, coupling), gram


def seasonal(d, complex, nu=0.5):
    """A trend, a drifting season and a Matérn rest, with one coupling."""
    (rest, k), (coupling, b) = scalar(1.5), learned(d, complex)
    line, cycle = kernels.Trend(0.4, 0.3), kernels.Season(0.37, harmonics=2, active_dims=[0])
    drift = MaternKernel(nu, active_dims=[0])
    scaled = ScaleKernel(cycle * drift)

    def gram(x1, x2):
        s, t = x1[:, :1], x2[:, :1]
        shape = season(s, t, cycle.period, cycle.smoothness, 2) * matern(
            s, t, drift.lengthscale, nu
        )
        return kron(trend(x1, x2, 0.4, 0.3) + scaled.outputscale * shape + k(x1, x2), b())

    return kernels.Separable((line + scaled + rest).double(), coupling), gram


def own(d, complex, triangular=False):
    """A process for each output. If `triangular`, each output takes in those of the later ones."""
    latents, grams = zip(*(scalar((0.5, 2.5)[a % 2]) for a in range(d)), strict=True)
    if triangular:
        kernel = kernels.Triangular(latents, order=range(d)[::-1], complex=complex).double()
        kernel.loadings.raw_entries.data.normal_(0, 0.7)
    else:
        kernel = kernels.OwnKernels(latents).double()
    kernel.units += torch.rand(d)

    def gram(x1, x2):
        columns = torch.eye(d, dtype=torch.complex128 if complex and triangular else torch.float64)
        places = [(d - 1 - a, d - 1 - b) for a in range(d) for b in range(a)]
        for place, raw in zip(places, kernel.loadings.raw_entries) if triangular else ():  # noqa: B905
            columns[place] = torch.complex(*raw) if complex else raw[0]
        pairs = zip(grams, (kernel.units[:, None] * columns).T, strict=True)
        return sum(kron(k(x1, x2), torch.outer(h, h.conj())) for k, h in pairs)

    return kernel, gram


def shared_plus_own(d, complex):
    """The outputs' own processes act near one place."""
    (shared, k1), (short, k2), (coupling, b) = scalar(), scalar(0.5), learned(d, complex)
    bump = kernels.Bump(P * [0.4], 0.3)
    kernel = kernels.SharedPlusOwn(shared, bump * short, d, complex=complex).double()
    kernel.kernels[0].coupling = coupling
    raw = kernel.kernels[1].coupling.raw_factor

    def gram(x1, x2):
        centre, width = 0.4 + 0.3 * bump.raw_shift, 0.3 * bump.raw_stretch.exp()
        a1, a2 = (torch.exp(-((x - centre) / width).square().sum(1) / 2) for x in (x1, x2))
        near = torch.outer(a1, a2) * k2(x1, x2)
        return kron(k1(x1, x2), b()) + kron(near, raw.flatten().square().diag())

    return kernel, gram


KERNELS = {
    "separable": separable,
    "fixed": lambda d, c: fixed(positive(d, complex=c)),
    "repeated eigenvalues": repeated_eigenvalues,
    "diagonal": lambda d, c: added(diagonal(d, c), diagonal(d, False)),
    "rank one": lambda d, c: separable(d, c, rank=1),
    "coregionalization": lambda d, c: added(separable(d, c), separable(d, c, nu=0.5)),
    "low-rank mixing": lambda d, c: added(separable(d, c, 1.5, 1), separable(d, c, 0.5, 1)),
    "shared coupling": shared_coupling,
    "factored": factored,
    "two factored": lambda d, c: added(factored(d, c), factored(d, False)),
    "separable + factored": lambda d, c: added(factored(d, c), separable(d, c)),
    "subclass": subclass,
    "complex base": complex_base,
    "composed": composed,
    "seasonal": seasonal,
    "triangular": lambda d, c: own(d, c, triangular=True),
    "shared plus own": shared_plus_own,
}


def with_gaps(y, fraction=0.2):
    gaps = torch.rand(y.shape) < fraction
    gaps.view(-1)[0] = False
    return y.masked_fill(gaps, torch.nan)


def long_format(n, d, c):
    cells = torch.randperm(n * d)[: max(1, int(0.9 * n * d))]
    directions = torch.eye(d, dtype=torch.float64)[cells % d]
    return {
        "x": points(n)[cells // d],
        "y": normal(len(cells), complex=c),
        "directions": directions,
    }


def replicates(n, d, c):
    return {"x": points(max(n // 5, 1))[torch.randint(max(n // 5, 1), (n,))]}


def noise_levels(n, d, c):
    levels = (0.5 * normal(n, 1, 1)).exp()
    return {"noise_covariance": 0.3 * levels * positive(d, complex=c)}


DATA = {
    "complete": lambda n, d, c: {},
    "gaps": lambda n, d, c: {"y": with_gaps(normal(n, d, complex=c))},
    "few gaps": lambda n, d, c: {"y": with_gaps(normal(n, d, complex=c), 0.04)},
    "mostly gaps": lambda n, d, c: {"y": with_gaps(normal(n, d, complex=c), 0.8)},
    "known variances": lambda n, d, c: {
        "y": with_gaps(normal(n, d, complex=c)),
        "noise": 0.05 + torch.rand(n, d, dtype=torch.float64),
    },
    "diagonal noise": lambda n, d, c: {
        "y": with_gaps(normal(n, d, complex=c)).index_fill(1, torch.arange(d)[2:3], torch.nan),
        "noise_covariance": torch.diag_embed(0.05 + torch.rand(n, d, dtype=torch.float64)),
    },
    "noise by row": lambda n, d, c: {"noise_covariance": 0.3 * positive(n, d, complex=c)},
    "noise levels": noise_levels,
    "noise levels with gaps": lambda n, d, c: {
        **noise_levels(n, d, c),
        "y": with_gaps(normal(n, d, complex=c)),
    },
    "one direction": lambda n, d, c: {
        "y": normal(n, complex=c),
        "directions": normal(n, d, complex=c),
    },
    "many directions": lambda n, d, c: {
        "y": with_gaps(normal(n, 2 * d, complex=c), 0.4),
        "directions": normal(n, 2 * d, d, complex=c),
        "noise": 0.1,
    },
    "same directions": lambda n, d, c: {
        "y": normal(n, d + 2, complex=c),
        "directions": normal(d + 2, d, complex=c).expand(n, -1, -1),
        "noise": 0.1,
    },
    "long format": long_format,
    "replicates": replicates,
    "replicates with gaps": lambda n, d, c: {
        **replicates(n, d, c),
        "y": with_gaps(normal(n, d, complex=c), 0.5),
    },
}


class Problem(NamedTuple):
    prior: opgp.GaussianProcess
    data: opgp.Observations
    dense: Dense
    leaves: list


def problem(kernel_name, data_name, *, n=20, d=3, complex=False, inputs=False):
    """A process, its data and the dense twin. `inputs` makes x and directions need gradients."""
    kernel, gram = KERNELS[kernel_name](d, complex)
    noise, noise_matrix = learned(d, complex)
    offset = torch.nn.Linear(P, d).double()
    given = {"x": points(n), "y": normal(n, d, complex=complex), **DATA[data_name](n, d, complex)}
    leaves = [*kernel.parameters(), *offset.parameters()]
    for name in ("y", "x", "directions", "noise", "noise_covariance") if inputs else ("y",):
        if isinstance(given.get(name), torch.Tensor):
            given[name] = given[name].clone().requires_grad_()
            leaves.append(given[name])
    dense = Dense(
        gram, **{"noise_covariance": noise_matrix(), **given}, mean=offset, complex=complex
    )
    if "noise_covariance" not in given:
        given["noise_covariance"] = noise
        leaves.append(noise.raw_factor)
    prior = opgp.GaussianProcess(kernel, mean=offset, complex=complex)
    return Problem(prior, opgp.Observations(**given), dense, leaves)
