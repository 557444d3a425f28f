"""Models of every built-in kind. `python -m tests.saved` writes today's format as fixtures."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch import kernels as stock
from gpytorch.constraints import Interval
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.priors import GammaPrior, LogNormalPrior

import opgp
from opgp import kernels, likelihoods, quantum
from opgp.saving.archive import VERSION
from tests.averaged import averaged
from tests.catalogue import normal, points, with_gaps
from tests.kernels.test_catalogue import CATALOGUE, separable
from tests.kernels.test_radial import DISTANCES, PROFILES

FIXTURES = Path(__file__).parent / "fixtures"


def by_hand(kernel, x=None, **options):
    x = opgp.kernels.as_operator_kernel(kernel).encode(points(6) if x is None else x).double()
    d, complex = opgp.kernels.as_operator_kernel(kernel.double()).output_space(x)
    return opgp.ExactModel(
        opgp.Observations(x, with_gaps(normal(len(x), d, complex=complex))), kernel, **options
    )


def radial(distance, profile="Matérn"):
    build, sample = DISTANCES[distance]
    return by_hand(kernels.Radial(build(), PROFILES[profile]()), sample())


def table():
    days = pd.date_range("2024-01-01", periods=12, tz="Europe/Oslo").repeat(2)
    long = pd.DataFrame({"day": days, "site": ["north", "süd"] * 12, "rain": normal(24).exp()})
    return opgp.fit(long[["day", "site"]], long["rain"], task="site", noise=0.01, transform="log")


def states():
    t = np.linspace(0, 9, 16)
    values = np.column_stack([np.cos(2 * t), np.sin(2 * t)]) * 0.9
    return quantum.fit_states(
        quantum.Measurements.from_expectations(t, ["X", "Y"], values, shots=500)
    )


def with_priors():
    base = stock.MaternKernel(
        lengthscale_prior=GammaPrior(2.0, 3.0), lengthscale_constraint=Interval(0.1, 9)
    )
    base = stock.ScaleKernel(base, outputscale_prior=LogNormalPrior(0.0, 1.0))
    base = base + stock.PeriodicKernel(active_dims=[1]) * stock.LinearKernel()
    return by_hand(
        stock.MultitaskKernel(base, 2), likelihood=MultitaskGaussianLikelihood(2).double()
    )


def with_noise_sources():
    shared = {"noise_kernel": separable(2), "noise_covariance": opgp.Covariance(2)}
    data = opgp.Observations(points(5), normal(5), directions=normal(5, 2), **shared)
    more = opgp.Observations(points(3), normal(3, 2), noise_covariance=torch.eye(2))
    return opgp.ExactModel(data, separable(2).double()).update(more)


def with_derived_column():
    x = points(14)
    y = (4 * x).sin() + 0.1 * normal(14, 2)
    y = torch.cat([y, y.sum(1, keepdim=True) + 3 * x[:, :1]], 1)
    return opgp.fit(x, y, kernel=stock.RBFKernel())


def with_likelihoods():
    x = points(12)
    level = x[:, 0] + 0.2 * normal(12)
    y = pd.DataFrame({"mass": level.exp(), "far": level, "low": level.clamp_min(0.3)})
    y["count"], y["wins"] = (9 * x[:, 1]).round(), (4 * x[:, 0]).round()
    y["kind"] = pd.Categorical(list("abc") * 4)
    each = {"far": "student", "low": likelihoods.Censored(0.3), "wins": likelihoods.Binomial(4)}
    each["count"] = likelihoods.NegativeBinomial(np.arange(1, 13))
    options = {"transform": {"mass": "log"}, "kernel": stock.RBFKernel(), "average": False}
    return opgp.fit(x, y, likelihood=each, **options)


NETWORK = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh())
MATRICES = 0.1 * torch.arange(16.0).view(4, 2, 2).cos()
MODELS = {
    **{
        name: lambda make=make: by_hand(make())
        for name, make in CATALOGUE.items()
        if "any" not in name
    },
    **{name: lambda name=name: radial(name) for name in DISTANCES if name != "metric"},
    **{f"profile {name}": lambda name=name: radial("Hilbert", name) for name in PROFILES},
    "algebra": lambda: by_hand(
        2.0 * separable(3, True).warp(NETWORK).congruence(normal(3, 2)) * stock.RQKernel()
    ),
    "distance kernel": lambda: by_hand(kernels.DistanceKernel(kernels.distances.Hilbert())),
    "multiplication": lambda: by_hand(
        kernels.Separable(
            stock.RBFKernel(), kernels.Multiplication(kernels.Grid([0, 1, 3]), [1.0, 2, 3])
        )
    ),
    "resolvent": lambda: by_hand(kernels.Resolvent(0.5 * torch.eye(2)), MATRICES),
    "Szegő": lambda: by_hand(kernels.Szego(0.5 * torch.eye(2)), MATRICES),
    "Kraus": lambda: by_hand(kernels.CompletelyPositive(normal(3, 2, 2, complex=True)), MATRICES),
    "lattice": lambda: by_hand(kernels.Lattice(range(3), [[0, 1], [1, 2]])),
    "inducing": lambda: by_hand(separable(2), solver=opgp.solvers.Inducing(points(3))),
    "iterative": lambda: by_hand(separable(2), solver=opgp.solvers.Iterative(tolerance=1e-10)),
    "tensor outputs": lambda: opgp.fit(points(8), normal(8, 2, 3), noise=0.1 * torch.ones(2, 3)),
    "fitted season": lambda: opgp.fit(
        2000 + points(30)[:, 0], normal(30), kernel=kernels.Trend() + kernels.Season(harmonics=2)
    ),
    "linear mean": lambda: opgp.fit(2000 + points(9), normal(9, 2, complex=True), mean="linear"),
    "priors": with_priors,
    "noise sources": with_noise_sources,
    "table": table,
    "states": states,
    "average": lambda: averaged(count=2, aside=True).model,
    "derived column": with_derived_column,
    "fitted triangular": lambda: opgp.fit(
        points(12),
        normal(12, 2),
        kernel=kernels.Triangular([stock.RBFKernel(), stock.MaternKernel()], shared_noise=True),
    ),
    "likelihoods": with_likelihoods,
}


@torch.no_grad()
def results(model):
    """Numbers that depend on all that was saved."""
    if isinstance(model, quantum.StateModel):
        law, more = model.predict([0.3, 12.0]).coordinates, model.diagnose().overdispersion
    else:
        law, more = model.predict(model.data.x[:2]), model.log_prob().item()
        more += sum(
            prior.log_prob(closure(m)).sum().item()
            for _, m, prior, closure, _ in model.named_priors()
        )
    parts = law.mean.flatten(), law.variance.flatten(), torch.tensor([more], dtype=torch.float64)
    return torch.cat(parts).numpy()


if __name__ == "__main__":
    folder, expected = FIXTURES / f"version-{VERSION}", {}
    folder.mkdir()
    for i, (name, make) in enumerate(MODELS.items()):
        torch.manual_seed(i)
        stem = f"{i:02}-{name.encode('ascii', 'ignore').decode().replace(' ', '-')}"
        (model := make()).save(folder / f"{stem}.opgp")
        expected[stem] = results(model)
    np.savez(folder / "results.npz", **expected)
