"""Where overhead counts: small fits, one point, updates and refits.

python -m experiments.benchmarks.small [--only TEXT]
"""

import time

import numpy as np
import torch
from gpytorch.kernels import MaternKernel

import opgp

from .harness import Measurement, arguments, measure, relative_error, show
from .problems import Problem


def truth(x):
    return np.sin(4 * x[:, 0]) + x[:, 1] ** 2 * np.cos(3 * x[:, 2])


def sample(n, seed):
    rng = np.random.default_rng(seed)
    x, new = rng.uniform(size=(n, 3)), rng.uniform(size=(500, 3))
    return x, truth(x) + 0.1 * rng.normal(size=n), new


def fitted(x, y, ours):
    """A function from points to their means and deviations. `ours` holds options, or is None."""
    if ours is not None:
        model = opgp.fit(x, y, kernel=MaternKernel(ard_num_dims=3), **ours)
        return lambda new: ((law := model.predict(new)).mean.numpy(), law.stddev.numpy())
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(3), nu=2.5)
    peer = GaussianProcessRegressor(kernel + kernels.WhiteKernel(0.1), normalize_y=True).fit(x, y)
    return lambda new: peer.predict(new, return_std=True)


def fits(n, ours):
    """Five data sets. It returns the mean RMSE."""
    sets = [sample(n, seed) for seed in range(5)]
    return lambda: np.mean(
        [np.sqrt(np.mean((fitted(x, y, ours)(new)[0] - truth(new)) ** 2)) for x, y, new in sets]
    )


def one_point(n, ours):
    x, y, new = sample(n, 0)
    predict = fitted(x, y, ours)
    return lambda: predict(new[:1])[0].item()


def update(problem, reuse):
    model, new = problem.ours(), problem.points(2)
    row, whole = new[:1], torch.cat([problem.points(), new[:1]])
    y = torch.cat([problem.targets(), problem.targets()[:1]])
    model.report  # noqa: B018 (it is factored before the clock starts)

    @torch.no_grad()
    def job():
        if reuse:
            return model.update(row, y[-1:]).predict(new[1:]).variance
        data = opgp.Observations(whole, y)
        fresh = opgp.ExactModel(data, model.kernel, likelihood=model.likelihood)
        return fresh.predict(new[1:]).variance

    return job


def loops(ours):
    """Bayesian optimisation of Branin-Currin. The seconds are those of the refits alone."""
    from botorch import fit_gpytorch_mll
    from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
    from botorch.models import SingleTaskGP
    from botorch.test_functions.multi_objective import BraninCurrin
    from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
    from gpytorch.mlls import ExactMarginalLogLikelihood

    from opgp.botorch import Model

    problem, seconds, volumes = BraninCurrin(negate=True).double(), 0.0, []
    for seed in range(3):
        torch.manual_seed(seed)
        x = torch.rand(6, 2, dtype=torch.float64)
        for _ in range(15):
            started = time.perf_counter()
            if ours:
                model = Model(opgp.fit(x, problem(x)))
            else:
                model = SingleTaskGP(x, problem(x))
                fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            seconds += time.perf_counter() - started
            gain = qLogNoisyExpectedHypervolumeImprovement(
                model, problem.ref_point, x, prune_baseline=True
            )
            options = torch.rand(500, 1, 2, dtype=torch.float64)
            with torch.no_grad():
                x = torch.cat([x, options[gain(options).argmax()]])
        volumes.append(
            DominatedPartitioning(problem.ref_point, problem(x)).compute_hypervolume().item()
        )
    return Measurement(seconds / 3, 0, None), {"hypervolume": np.mean(volumes)}


def wide(rows, columns, outputs):
    rng = np.random.default_rng(0)
    latent = rng.uniform(size=(rows, 2))
    x = latent if columns == 2 else latent @ rng.normal(size=(2, columns))
    y = np.sin(latent @ rng.normal(0, 2, (2, outputs))) + 0.1 * rng.normal(size=(rows, outputs))
    return lambda: opgp.fit(x, y).search.steps


def main():
    only, plain = arguments(__doc__).only, {"average": False, "likelihood": "gaussian"}
    names = {"opgp": {}, "opgp, one model": plain, "scikit-learn": None}
    if only in (title := "refits in a loop of 15 rounds, 2 objectives, 3 seeds"):
        found = {name: loops(ours) for name, ours in (("opgp", True), ("SingleTaskGP", False))}
        show(title, found)
    for n in 20, 60, 200:
        if only in (title := f"five fits with 500 predictions each, n={n}"):
            found = {name: measure(fits, n, ours, budget=1) for name, ours in names.items()}
            show(title, {name: (m, {"RMSE": m.result}) for name, m in found.items()})
    if only in (title := "mean and variance at one point, n=150"):
        found = {name: measure(one_point, 150, ours, budget=1) for name, ours in names.items()}
        show(title, {name: (m, {"mean": m.result}) for name, m in found.items()})
    for n, d in (2000, 1), (2000, 3), (900, 2):
        if only in (title := f"update by one row, then predict, n={n}, d={d}"):
            reused, fresh = (measure(update, Problem(n, d), how, budget=1) for how in (True, False))
            error = {"variance error": relative_error(reused.result, fresh.result)}
            show(title, {"update": (reused, error), "factoring again": (fresh, {})})
    for title, sizes in {
        "wide: 100 rows, by columns": {p: (100, p, 1) for p in (200, 2000, 20_000)},
        "wide: 30 rows, by outputs": {d: (30, 2, d) for d in (20, 200, 1000)},
    }.items():
        if only in title:
            found = {size: measure(wide, *shape, budget=0) for size, shape in sizes.items()}
            show(title, {size: (m, {"steps": m.result}) for size, m in found.items()})


if __name__ == "__main__":
    main()
