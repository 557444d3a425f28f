"""Models of the less common things that a file may hold, written with public names only.

An earlier release can therefore run this module, to write fixtures in its own format:
`python -m tests.unusual FOLDER`. Each function gives a model, and the parts to pass to `load`.
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from gpytorch import constraints, likelihoods, means, priors
from gpytorch import kernels as stock
from torch import distributions as laws
from torch import nn

import opgp
from opgp import kernels
from opgp.kernels import distances, profiles
from tests.catalogue import Delayed, normal, points
from tests.saved import by_hand, results, separable


def scalar(kernel, x=None, **options):
    x = 0.3 * points(6).tanh() if x is None else x
    return opgp.ExactModel(opgp.Observations(x, normal(len(x))), kernel.to(x.dtype), **options)


def stock_kernels():
    rbf, arc = stock.RBFKernel, stock.ArcKernel(stock.MaternKernel(), ard_num_dims=2)
    arc.base_kernel.lengthscale = 0.4
    parts = [
        stock.PiecewisePolynomialKernel(1, ard_num_dims=2) * stock.ConstantKernel(),
        stock.CosineKernel(active_dims=[0]) * stock.PolynomialKernel(3),
        stock.SpectralMixtureKernel(2, ard_num_dims=2),
        stock.SpectralDeltaKernel(2, num_deltas=3),
        stock.ScaleKernel(stock.RFFKernel(4)),
        stock.CylindricalKernel(3, rbf()),
        stock.NewtonGirardAdditiveKernel(rbf(), 2),
        arc,
    ]
    return scalar(stock.AdditiveKernel(*parts), likelihood=likelihoods.GaussianLikelihood()), [arc]


def stock_outputs():
    kernel = stock.LCMKernel([stock.RBFKernel(), stock.RQKernel()], 3, rank=[1, 2])
    mean = means.MultitaskMean([means.LinearMean(2, bias=False), *[means.ConstantMean()] * 2], 3)
    noise = likelihoods.MultitaskGaussianLikelihood(3, rank=2, has_global_noise=False)
    return by_hand(kernel, mean=mean.double(), likelihood=noise.double()), []


def priors_and_constraints():
    def build():
        positive = constraints.Positive(torch.exp, torch.log, initial_value=0.7)
        wide = priors.MultivariateNormalPrior(torch.ones(2), torch.eye(2) + 1, transform=torch.log)
        first = stock.RBFKernel(2, lengthscale_prior=wide, lengthscale_constraint=positive)
        first.register_prior("box", priors.SmoothedBoxPrior(0.1, 3.0), "lengthscale")
        second = stock.PeriodicKernel(
            lengthscale_prior=priors.UniformPrior(0.01, 9.0),
            period_length_prior=priors.HalfCauchyPrior(2.0),
            period_length_constraint=constraints.GreaterThan(0.1, transform=None, initial_value=2),
        )
        base = stock.ScaleKernel(first + second, priors.HorseshoePrior(0.5))
        base.register_constraint("raw_outputscale", constraints.LessThan(5.0))
        lkj = priors.LKJCovariancePrior(2, 1.5, priors.HalfNormalPrior(2.0))
        return stock.MultitaskKernel(base, 2, rank=2, task_covar_prior=lkj)

    return by_hand(build()), [build()]


def networks():
    layers = OrderedDict(first=nn.Linear(2, 4, bias=False), slope=nn.PReLU(4), gate=nn.GLU())
    shared = nn.Linear(2, 2)
    rest = shared, nn.Hardtanh(-0.5, 0.8), shared, nn.RReLU(), nn.Softplus(2, 5), nn.GELU("tanh")
    warp = laws.ComposeTransform(
        [
            laws.CumulativeDistributionTransform(laws.LogNormal(0.0, 2.0)),
            laws.PowerTransform(torch.tensor(0.5)),
            laws.AffineTransform(0.5, torch.tensor([1.0, 2.0])),
        ]
    )
    kernel = separable(2).warp(nn.Sequential(nn.Sequential(layers), *rest))
    kernel = kernel + separable(2).warp(warp).warp(torch.exp)
    return by_hand(kernel, mean=nn.Linear(2, 2).double()).eval(), []


def sharing():
    base, other, coupling = stock.RBFKernel(), stock.MaternKernel(0.5), opgp.Covariance(2, rank=1)
    other.raw_lengthscale = base.raw_lengthscale
    frozen = stock.RQKernel().requires_grad_(False)
    frozen.note, frozen.extra = ("trend", 3), nn.ParameterList([torch.ones(2)])
    frozen.register_buffer("marks", torch.arange(3))
    convolved = kernels.Convolved(2, columns=2)
    convolved.coupling = coupling
    kernel = kernels.Sum(
        kernels.Separable(base * frozen, coupling),
        kernels.Separable(other + base, kernels.Grouped([1, 0])),
        convolved.congruence(nn.Parameter(normal(2, 2))),
    )
    return by_hand(kernel, likelihood=opgp.GaussianNoise(kernels.Isotropic(2, start=0.1))), []


def single_precision():
    root, grid = normal(3, 1).float(), kernels.Grid([0, 0.1, 0.3])
    kernel = kernels.Sum(
        kernels.Separable(
            kernels.Lines([[1.0, -2.0]]) * kernels.Fading([0, 1], [2, 1]), root @ root.T
        ),
        kernels.Separable(stock.RBFKernel(), kernels.Integral(grid, stock.RBFKernel())),
    )
    data = opgp.Observations(
        points(6).float(), normal(6, 3).float(), noise_covariance=root @ root.T
    )
    noise = opgp.GaussianNoise(opgp.Covariance(3))
    solver = opgp.solvers.Iterative(generator=torch.Generator().manual_seed(3))
    return opgp.ExactModel(
        data, kernel.double(), likelihood=noise, solver=solver
    ).float().double(), []


def own_parts():
    def build():
        basis = kernels.Basis(lambda t: torch.stack([t**0, t], 1), kernels.Grid([0, 1, 3, 4]))
        radial = kernels.Radial(distances.Embedding(lambda x: x.sin()), profiles.Laplace())
        first = kernels.Separable(radial, kernels.Multiplication(basis, lambda t: 1 + t[:, 0]))
        return (first + Delayed(2)).warp(lambda x: x / 2).double()

    def noise():
        return separable(2).warp(lambda x: 3 * x).double()

    def mean(x):
        return x**2

    data = opgp.Observations(points(6), normal(6, 2), noise_kernel=noise())
    return opgp.ExactModel(data, build(), mean=mean), [build(), mean, noise()]


def known_noise_of_logarithms():
    data = opgp.Observations(points(6), normal(6, 2).exp(), noise_covariance=0.1 * torch.eye(2))
    return opgp.ExactModel(data, separable(2).double(), transform="log"), []


UNUSUAL = {
    make.__name__: make
    for make in (
        *(stock_kernels, stock_outputs, priors_and_constraints, networks, sharing),
        *(single_precision, own_parts, known_noise_of_logarithms),
    )
}


@torch.no_grad()
def moved(model):
    """With parameters that no constructor would give."""
    for raw in model.parameters():
        raw += 0.1 * torch.rand_like(raw)
    return model


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir()
    for name, make in UNUSUAL.items():
        torch.manual_seed(0)
        expected[name] = results(model := moved(make()[0]))
        model.save(folder / f"{name}.opgp")
    np.savez(folder / "results.npz", **expected)
