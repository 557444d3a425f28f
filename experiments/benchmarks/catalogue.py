"""Tests, scores and kernels beside their peers. It needs `pip install ".[benchmarks]"`.

python -m experiments.benchmarks.catalogue [--only TEXT]
"""

import statistics
import time

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import kernels, stats
from opgp.kernels import Radial, distances, profiles

from .harness import arguments, measure, show
from .problems import WidePeer


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test(n, ours):
    x, y = normal(n, 5), 0.1 + normal(n, 5, seed=1)
    if ours:
        return lambda: stats.two_sample_test(x, y).pvalue
    from hyppo.ksample import MMD

    MMD().test(x[:10], y[:10], reps=5, auto=False)  # compiles
    return lambda: MMD().test(x, y, reps=1000, auto=False, random_state=0).pvalue


def score(shape, ours):
    members, outcome = normal(*shape), normal(shape[0], *shape[2:], seed=1)
    if ours:
        rule = stats.crps if len(shape) == 2 else stats.energy_score
        return lambda: rule(members, outcome).mean().item()
    import scoringrules

    rule, estimator = (
        (scoringrules.crps_ensemble, "qd") if len(shape) == 2 else (scoringrules.es_ensemble, "nrg")
    )
    rule(outcome[:2], members[:2], estimator=estimator, backend="numba")  # compiles
    return lambda: rule(outcome, members, estimator=estimator, backend="numba").mean()


def embedding(count, size, ours):
    """exp(-MMD²) between bags in the plane, and its gradient in the inner lengthscale."""
    bags = torch.tensor(normal(count, size, 2) + normal(count, 1, 2, seed=1))
    kernel = Radial(distances.MeanEmbedding(RBFKernel())).double()
    inner = kernel.distance.kernel

    def loop():
        # Each pair's graph is used and freed at once, or memory would run to hundreds of GB.
        values, slopes = torch.zeros(2, count, count, dtype=torch.float64)
        length = inner.lengthscale.detach().requires_grad_()
        for i in range(count):
            for j in range(i + 1):
                value = (torch.cdist(bags[i], bags[j]).square() * (-0.5 / length**2)).exp().mean()
                values[i, j] = values[j, i] = value.detach()
                slopes[i, j] = slopes[j, i] = torch.autograd.grad(value, length)[0].squeeze()
        products = values + slopes * (inner.lengthscale - length.detach())
        squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
        return (-squares / kernel.lengthscale**2).exp()

    def job():
        gram = kernel(bags).to_dense() if ours else loop()
        return torch.autograd.grad(gram.sum(), inner.raw_lengthscale)[0].item()

    return job


def derivative_step(n, p, ours):
    x, y = torch.tensor(normal(n, p)), torch.tensor(normal(n, p + 1, seed=1))
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(p + 1).double()
    if ours:
        kernel = kernels.WithGradients(RBFKernel(ard_num_dims=p)).double()
        model = opgp.ExactModel(opgp.Observations(x, y), kernel, likelihood=likelihood)
    else:
        model = WidePeer(x, y, likelihood, gpytorch.kernels.RBFKernelGrad(ard_num_dims=p).double())
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def job():
        with gpytorch.settings.max_cholesky_size(10**9):
            density = mll(model(x), y)
            density.backward()
        return density.item()

    return job


def grams(size=1200):
    """Each kernel's dense Gram matrix of `size` rows with its gradient, in one process."""
    nodes = np.linspace(0, 1, 50)
    plane, curves, bags = (torch.tensor(normal(size, *shape)) for shape in ((2,), (50,), (10, 1)))
    separable = kernels.Separable(MaternKernel(), opgp.Covariance(3))
    on_plane = {
        "GPyTorch's scalar Matérn": MaternKernel(ard_num_dims=2),
        "Separable": separable,
        "CurlFree": kernels.CurlFree(),
        "DivergenceFree": kernels.DivergenceFree(),
        "Helmholtz": kernels.Helmholtz(),
        "WithGradients": kernels.WithGradients(MaternKernel()),
        "MultivariateMatern": kernels.MultivariateMatern(3),
        "Convolved": kernels.Convolved(3, columns=2),
        "SpectralMixture, 2 components": kernels.SpectralMixture(3, columns=2),
        "SpectralMixture, complex": kernels.SpectralMixture(3, columns=2, complex=True),
        "OrthogonalMixing": kernels.OrthogonalMixing([MaternKernel(), RBFKernel()], 3),
        "VaryingMixing": kernels.VaryingMixing(separable, kernels.AffineMixing(2, 3)),
        "Views, group of 2": kernels.Views(
            MaternKernel(), [[0, 1], [1, -1]], group=[[0, 1], [1, 0]]
        ),
    }
    shapes = profiles.Gaussian, profiles.Laplace, profiles.Cauchy, profiles.Matern
    cases = {name: (kernel, plane) for name, kernel in on_plane.items()}
    cases |= {
        f"{s.__name__} profile": (Radial(distances.Hilbert(nodes), s()), curves) for s in shapes
    }
    cases["CovarianceForm"] = Radial(distances.CovarianceForm(nodes, MaternKernel())), curves
    cases["Lp, p=1.5"] = Radial(distances.Lp(nodes, 1.5)), curves
    cases["Monge, bags of 10"] = Radial(distances.Monge()), bags
    cases["Fourier, bags of 10"] = Radial(distances.Fourier()), bags
    cases["MeanEmbedding, learned, bags of 10"] = Radial(distances.MeanEmbedding(RBFKernel())), bags
    rows = {}
    for name, (kernel, x) in cases.items():
        view = kernels.as_operator_kernel(kernel.double())
        x = view.encode(x)
        x = x[: size // view.output_space(x).d]
        times = []
        for _ in range(6):
            started = time.perf_counter()
            gram = (kernel(x) if "GPyTorch" in name else view.gram(x)).to_dense()
            gram.backward(torch.ones_like(gram))
            times.append(time.perf_counter() - started)
        rows[name] = {"first, ms": 1e3 * times[0], "then, ms": 1e3 * statistics.median(times[1:])}
    table = pd.DataFrame(rows).T
    table["ratio"] = table["then, ms"] / table["then, ms"].iloc[0]
    print(f"\nGram matrix of {size} rows, with its gradient\n{table.round(2).to_string()}")


ROWS = {
    "two-sample test, 200 + 200": (test, [200], "hyppo"),
    "two-sample test, 70 + 70": (test, [70], "hyppo"),
    "two-sample test, 20,000 + 20,000": (test, [20_000], None),
    "energy score, 5000 x 50 x 20": (score, [(5000, 50, 20)], "scoringrules"),
    "energy score, 700 x 130 x 4": (score, [(700, 130, 4)], "scoringrules"),
    "CRPS, 100,000 x 50": (score, [(100_000, 50)], "scoringrules"),
    "CRPS, 3000 x 400": (score, [(3000, 400)], "scoringrules"),
    "mean embedding, 500 bags of 200": (embedding, [500, 200], "loop over pairs"),
    "derivative step, n=500, p=3": (derivative_step, [500, 3], "RBFKernelGrad"),
    "derivative step, n=90, p=6": (derivative_step, [90, 6], "RBFKernelGrad"),
}


def main():
    only = arguments(__doc__).only
    for title, (job, given, peer) in ROWS.items():
        if only in title:
            found = {name: measure(job, *given, name == "opgp") for name in ("opgp", peer) if name}
            show(title, {name: (m, {"result": f"{m.result:.10g}"}) for name, m in found.items()})
    if only in "Gram":
        grams()


if __name__ == "__main__":
    main()
