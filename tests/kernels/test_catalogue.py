"""The operator-valued kernels: conformance, formulas from elsewhere, and unaided fits."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels
from opgp.testing import check_kernel
from tests.catalogue import KERNELS, Delayed, Features, normal, points
from tests.reference import assert_close, matern


def separable(d, complex=False):
    return kernels.Separable(MaternKernel(), opgp.Covariance(d, complex=complex))


CATALOGUE = {
    "curl-free": lambda: kernels.CurlFree(),
    "divergence-free": lambda: kernels.DivergenceFree(
        ScaleKernel(MaternKernel(1.5, ard_num_dims=2))
    ),
    "Helmholtz": lambda: kernels.Helmholtz(MaternKernel(), RBFKernel(ard_num_dims=2)),
    "gradients": lambda: kernels.WithGradients(MaternKernel(ard_num_dims=2)),
    "Matérn": lambda: kernels.MultivariateMatern(3, nu=[0.3, 1.5, 4.0], columns=2),
    "complex Matérn": lambda: kernels.MultivariateMatern(2, complex=True),
    "convolved": lambda: kernels.Convolved(3, columns=2),
    "spectral": lambda: kernels.SpectralMixture(3, columns=2),
    "complex spectral": lambda: kernels.SpectralMixture(2, complex=True),
    "orthogonal": lambda: kernels.OrthogonalMixing([MaternKernel(0.5), RBFKernel()], 4),
    "complex orthogonal": lambda: kernels.OrthogonalMixing([RBFKernel()] * 2, 2, complex=True),
    "varying": lambda: kernels.VaryingMixing(separable(3), kernels.AffineMixing(2, 3)),
    "varying, any terms": lambda: kernels.VaryingMixing(
        separable(2, True) + kernels.Factored(Features(2, True)) + Delayed(2), Features(2, True, 3)
    ),
    "views": lambda: kernels.Views(
        MaternKernel(ard_num_dims=2),
        [[0, 1], [1, -1]],
        group=[[0, 1], [1, 0]],
        coupling=opgp.Covariance(2),
    ),
    "trend and season": lambda: kernels.Separable(
        ScaleKernel(kernels.Trend()) + kernels.Season(active_dims=[0]) * MaternKernel(0.5),
        opgp.Covariance(2),
    ),
    "curves": lambda: kernels.Separable(
        RBFKernel(), kernels.Integral(kernels.Grid([0, 1, 3]), RBFKernel())
    ),
    "tensors": lambda: kernels.Separable(
        RBFKernel(), kernels.TensorProduct(opgp.Covariance(2), torch.eye(2))
    ),
    "categorical": lambda: kernels.Separable(
        kernels.Categorical(MaternKernel(), [1]), opgp.Covariance(2)
    ),
    "own kernels": lambda: kernels.OwnKernels([MaternKernel(0.5), RBFKernel()]),
    "triangular": lambda: kernels.Triangular(
        [MaternKernel(), RBFKernel(), RBFKernel()], order=[2, 0, 1], shared_noise=True, complex=True
    ),
    "shared plus own": lambda: kernels.SharedPlusOwn(MaternKernel(0.5), RBFKernel(), 2),
    "bump": lambda: kernels.Separable(
        RBFKernel() + kernels.Bump([0.5, 0.4], 0.9) * MaternKernel(), opgp.Covariance(2)
    ),
}


@pytest.mark.parametrize("name", CATALOGUE)
def test_conformance(name):
    check_kernel(CATALOGUE[name](), 3 * points(6))


@pytest.mark.parametrize("name", sorted(set(KERNELS) - {"repeated eigenvalues"}))
def test_conformance_of_the_core_kernels(name):
    check_kernel(KERNELS[name](2, True)[0], points(5))


def test_conformance_of_the_kernels_on_matrices():
    x = normal(4, 2, 2, complex=True) / 4
    for kernel in (kernels.Szego, kernels.Resolvent):
        check_kernel(kernel(0.5 * torch.eye(2)), x)


class Faulty(kernels.OperatorKernel):
    def __init__(self, blocks):
        super().__init__()
        self.function, self.scale = blocks, torch.nn.Parameter(torch.ones(()))

    def blocks(self, x1, x2):
        return self.function(x1[:, :1] - x2[:, 0], self.scale)[..., None, None]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (lambda lag, s: (s**2 * lag).exp(), "Hermitian"),
        (lambda lag, s: s**2 * (-(lag**4)).exp(), "not positive"),
        (lambda lag, s: s * (-(lag**2)).exp(), "not positive semidefinite at random"),
        (lambda lag, s: s**2 * (-((lag * len(lag)) ** 2)).exp(), "subset"),
        (lambda lag, s: (-((s * lag).square().sqrt())).exp(), "wrong gradient"),
    ],
)
def test_the_check_names_what_is_wrong(blocks, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(Faulty(blocks), 2 * points(8), trials=20)


@pytest.mark.parametrize("nu", [1.5, 2.5, math.inf])
def test_derivative_kernels_differentiate_their_potential(nu):
    base = (
        RBFKernel(ard_num_dims=3) if nu == math.inf else MaternKernel(nu, ard_num_dims=3)
    ).double()
    base.lengthscale = torch.tensor([0.5, 1.0, 2.0])
    pair = normal(6)

    def k(pair):
        return matern(pair[None, :3], pair[None, 3:], base.lengthscale, nu)[0, 0]

    first = torch.autograd.functional.jacobian(k, pair)
    second = torch.autograd.functional.hessian(k, pair)[:3, 3:]
    s, t = pair[None, :3], pair[None, 3:]
    assert_close(kernels.CurlFree(base).blocks(s, t)[0, 0], second)
    assert_close(
        kernels.DivergenceFree(base).blocks(s, t)[0, 0],
        second.trace() * torch.eye(3).double() - second,
    )
    expected = torch.cat(
        [torch.cat([k(pair)[None], first[3:]])[None], torch.column_stack([first[:3], second])]
    )
    assert_close(kernels.WithGradients(base).blocks(s, t)[0, 0], expected)


def test_gradients_match_gpytorch():
    x = points(5)
    assert_close(
        kernels.WithGradients().double().gram(x).to_dense(),
        gpytorch.kernels.RBFKernelGrad().double()(x).to_dense(),
    )


@pytest.mark.parametrize("p", [2, 3])
def test_draws_have_no_divergence_or_no_curl(p):
    def jacobian(kernel):
        paths = opgp.GaussianProcess(kernel).sample_paths(anchors=normal(10, p))
        return torch.autograd.functional.jacobian(lambda s: paths(s[None])[0, 0], normal(p))

    free, gradient = (
        jacobian(kernels.DivergenceFree(MaternKernel(ard_num_dims=p))),
        jacobian(kernels.CurlFree()),
    )
    assert free.trace().abs() < 1e-10 * free.norm()
    assert_close(gradient, gradient.T, 1e-10)


def test_multivariate_matern_has_its_marginals_and_the_published_cross_term():
    kernel, x = kernels.MultivariateMatern(2, nu=[0.5, 2.5]).double(), points(5)
    kernel.nu, kernel.lengthscales, kernel.coupling.matrix = (
        [0.5, 2.5],
        [1, 5**0.5],
        [[4, 2], [2, 1]],
    )
    blocks = kernel.blocks(x, x)  # both rates are 1: the parsimonious model
    assert_close(blocks[..., 0, 0], 4 * matern(x, x, 1, 0.5), 1e-9)
    assert_close(blocks[..., 1, 1], matern(x, x, 5**0.5, 2.5), 1e-9)
    bound = math.gamma(1.5) / math.sqrt(math.gamma(0.5) * math.gamma(2.5))
    assert_close(blocks[..., 0, 1], 2 * bound * matern(x, x, 3**0.5, 1.5), 1e-9)


def test_convolved_is_a_convolution():
    kernel, grid = kernels.Convolved(2, rank=1).double(), np.linspace(-20, 20, 8001)
    kernel.lengthscales, kernel.coupling.matrix = [[0.5], [2.0]], [[1, 1], [1, 1]]
    first, second = np.exp(-((grid / 0.5) ** 2)), np.exp(-(((grid - 0.7) / 2) ** 2))
    expected = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert kernel.blocks([0.0], [0.7])[0, 0, 0, 1].item() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("complex", [False, True])
def test_the_spectral_mixture_integrates_its_cross_spectrum(complex):
    kernel, omega = (
        kernels.SpectralMixture(2, 1, complex=complex).double(),
        np.linspace(-30, 30, 12001),
    )
    widths, centres, delays, phase = (
        np.array([0.8, 1.7]),
        np.array([2.0, 3.1]),
        np.array([0.3, -0.4]),
        np.exp(0.9j),
    )
    kernel.lengthscales, kernel.frequencies, kernel.delays = (
        v[:, None] for v in (widths, centres, delays)
    )
    kernel.couplings[0].matrix = np.array([[1, phase], [phase.conjugate(), 1]])
    roots = np.exp(
        -((widths[:, None] * (omega - centres[:, None])) ** 2) / 4 + 1j * omega * delays[:, None]
    )
    roots /= np.linalg.norm(roots, axis=1, keepdims=True)
    expected = phase * (roots[0] * roots[1].conj() * np.exp(0.6j * omega)).sum()
    actual = kernel.blocks([1.0], [0.4])[0, 0, 0, 1].item()
    assert actual == pytest.approx(expected if complex else expected.real, rel=1e-9)


def test_views_average_over_the_group():
    base, x = MaternKernel(ard_num_dims=2).double(), points(3)
    base.lengthscale = torch.tensor([0.3, 2.0])
    kernel = kernels.Views(base, [[0, 1], [1, -1]], group=[[0, 1], [1, 0]])
    first, second = x, torch.column_stack([x[:, 1], torch.zeros(3)])
    pairs = [(a, b) for a in (first, first.flip(1)) for b in (second, second.flip(1))]
    assert_close(
        kernel.blocks(x, x)[..., 0, 1],
        sum(matern(a, b, base.lengthscale, 2.5) for a, b in pairs) / 4,
    )


def test_varying_mixing_multiplies_on_both_sides():
    (inner, gram), mixing, x = (
        KERNELS["separable + factored"](2, True),
        Features(2, True, 3),
        points(4),
    )
    wide = torch.block_diag(*mixing(x))
    assert_close(
        kernels.VaryingMixing(inner, mixing).gram(x).to_dense(), wide @ gram(x, x) @ wide.mH
    )


def test_orthogonal_mixing_leaves_scalar_problems():
    kernel = kernels.OrthogonalMixing([MaternKernel(0.5), RBFKernel(), MaternKernel()], 20).double()
    kernel.raw_rotation.data.normal_()
    assert_close(kernel.directions.T @ kernel.directions, torch.eye(3))
    model = opgp.ExactModel(opgp.Observations(points(300), normal(300, 20)), kernel)
    assert model.report.solver == "low-rank mixing + Cholesky per output"


def flow(x):
    a, b = (2 * x[:, 0]).sin() * (2 * x[:, 1]).cos(), (2 * x[:, 0]).cos() * (2 * x[:, 1]).sin()
    return torch.stack([a, -b], 1), torch.stack([a, b], 1)


def tones(x):
    angles = 40 * x[:, :1] + torch.tensor([0, 1.0])
    return (1j * angles).exp() + 0.5 * (-17j * x[:, :1]).exp()


TRUTHS = {
    "curl-free": lambda x: flow(x)[1] + 3,
    "divergence-free": lambda x: flow(x)[0],
    "Helmholtz": lambda x: flow(x)[0] + 0.5 * flow(x)[1],
    "gradients": lambda x: torch.column_stack([9e3 - 500 * (2 * x).cos().prod(1), flow(x)[1]]),
    "Matérn": lambda x: (x.sum(1, keepdim=True) * torch.tensor([2, 3, 4])).sin(),
    "convolved": lambda x: (3 * x[:, :1]).sin() * torch.tensor([1, -2, 0.5]),
    "spectral": lambda x: (9 * x[:, :1] - 6 * x[:, 1:] + torch.tensor([0, 1, 2])).sin(),
    "orthogonal": lambda x: flow(x)[0].repeat(1, 2) * torch.tensor([1, 2, -1, 1]),
    "varying": lambda x: (3 * x[:, :1]).sin() * (1 + x[:, 1:] * torch.tensor([0, -2, 1])),
    "views": lambda x: torch.stack([(3 * x).sin().sum(1), (3 * x[:, 1]).sin()], 1),
    "complex spectral": tones,
}


@pytest.mark.parametrize("name", TRUTHS)
def test_fit_works_unaided_in_any_units(name):
    x, new = (points(n)[:, : 1 if name == "complex spectral" else 2] for n in (70, 50))
    y, truth = 1e-3 * TRUTHS[name](x), 1e-3 * TRUTHS[name](new)
    model = opgp.fit(1000 * x, y + 5e-5 * torch.randn_like(y), kernel=CATALOGUE[name]())
    law = model.predict(1000 * new)
    errors = (law.mean - truth).abs().square().mean(0).sqrt()
    assert (errors < (0.01 * truth.std(0)).clamp_min(5e-5)).all()
    assert ((law.mean - truth).abs() < 2.5 * law.stddev).double().mean() > 0.85
    assert type(model.kernel).__name__ in str(model)


def test_starts_survive_wrappers_mixed_units_and_negative_frequencies():
    x, new, units = points(50), points(20), torch.tensor([1e3, 1.0]).double()
    t = torch.linspace(0, 1, 50, dtype=torch.float64)[:, None]
    for kernel, truth, inputs, stretch in [
        (ScaleKernel(kernels.DivergenceFree()), lambda x: flow(x)[0] + 1000, x, 1),
        (
            kernels.WithGradients(),
            lambda x: torch.column_stack([-(2 * x).cos().prod(1) / 2, flow(x)[1] / units]),
            x,
            units,
        ),
        (
            kernels.SpectralMixture(2, 1),
            lambda x: (-1j * (40 * x[:, :1] + torch.tensor([0, 1]))).exp(),
            t,
            1,
        ),
    ]:
        y, at = truth(inputs), new[:, : inputs.shape[1]]
        model = opgp.fit(inputs * stretch, y + 0.05 * y.std(0) * torch.randn_like(y), kernel=kernel)
        assert ((model.predict(at * stretch).mean - truth(at)).abs() < 0.2 * y.std(0)).all()
