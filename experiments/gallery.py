"""A draw from each kernel of the catalogue: python -m experiments.gallery."""

import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from matplotlib.figure import Figure

import opgp
from opgp import kernels
from opgp.kernels import Radial, distances, profiles

from .figures import options, save

TIED = [[1.0, 0.95], [0.95, 1.0]]


def on_a_line():
    matern = kernels.MultivariateMatern(2, nu=[0.5, 3.0])
    convolved, spectral = kernels.Convolved(2, rank=1), kernels.SpectralMixture(2, 1)
    matern.coupling.matrix, convolved.lengthscales = TIED, [[0.15], [0.6]]
    spectral.lengthscales, spectral.frequencies, spectral.delays = 2.0, 7.0, [[0.0], [0.25]]
    spectral.couplings[0].matrix = TIED
    separable = kernels.Separable(MaternKernel(), TIED)
    return {
        "Separable": separable,
        "MultivariateMatern": matern,
        "Convolved": convolved,
        "SpectralMixture": spectral,
        "OrthogonalMixing": kernels.OrthogonalMixing(
            [MaternKernel(0.5), RBFKernel()], 2
        ).congruence([[0.3, 0.3], [1.0, -1.0]]),
        "VaryingMixing": kernels.VaryingMixing(
            separable, lambda x: torch.diag_embed(torch.cat([x**0, 1 - x / 2.5], 1))
        ),
        "Views (s and 5 − s)": kernels.Views(MaternKernel(), lambda x: torch.stack([x, 5 - x], 1)),
        "WithGradients": kernels.WithGradients(),
        "Factored": kernels.Factored(
            lambda x: torch.stack([x.sin(), (2 * x).cos()], 1) * torch.tensor([1.0, -0.5])
        ),
    }


def main():
    out = options(__doc__).out
    torch.manual_seed(3)
    axes = Figure(figsize=(13, 10), layout="constrained").subplots(4, 4).ravel()
    free, line = iter(axes), torch.linspace(0, 5, 300, dtype=torch.float64)
    plane = torch.cartesian_prod(*2 * [torch.linspace(0, 2.5, 14, dtype=torch.float64)])

    def draw(kernel, x):
        with torch.no_grad():
            return opgp.GaussianProcess(kernel).sample(x)[0]

    def panel(title):
        each = next(free)
        each.set(title=title, xticks=[], yticks=[])
        return each

    for name, kernel in on_a_line().items():
        panel(name).plot(line, draw(kernel, line))
    for kind in (kernels.CurlFree, kernels.DivergenceFree, kernels.Helmholtz):
        panel(kind.__name__).quiver(*plane.T, *draw(kind(), plane).T)
    shapes = [
        profiles.Gaussian(),
        profiles.RationalQuadratic(0.3),
        profiles.Matern(1.0),
        profiles.Laplace(),
    ]
    each = panel("Radial: four profiles")
    for i, shape in enumerate(shapes):
        each.plot(
            line, draw(Radial(distances.Hilbert(), shape), line) - 4 * i, label=type(shape).__name__
        )
    each.legend(fontsize=7)
    t = torch.linspace(0, 1, 40, dtype=torch.float64)
    curves, samples = (
        (t * (1 + 3 * line[:, None])).sin(),
        torch.randn(30) * (0.2 + line[:, None]) + line[:, None],
    )
    on_curves = [distances.Hilbert(t), distances.Lp(t, 1), distances.CovarianceForm(t, RBFKernel())]
    on_samples = [distances.MeanEmbedding(), distances.Fourier(), distances.Monge()]
    for title, family, x in [
        ("Radial along sin((1 + 3s) t)", on_curves, curves),
        ("Radial along N(s, s²)", on_samples, samples),
    ]:
        each = panel(title)
        for i, distance in enumerate(family):
            each.plot(line, draw(Radial(distance), x) - 4 * i, label=type(distance).__name__)
        each.legend(fontsize=7)
    panel("DistanceKernel").plot(line, draw(kernels.DistanceKernel(distances.Lp(None, 2)), line))
    save(axes, out / "gallery.png")


if __name__ == "__main__":
    main()
