"""Where overhead counts: small fits, one point, updates and refits.

python -m experiments.benchmarks.small [--only TEXT]
"""

import numpy as np
import torch
from gpytorch.kernels import MaternKernel

import opgp

from .harness import arguments, measure, relative_error, show
from .problems import Problem


def truth(x):
    return np.sin(4 * x[:, 0]) + x[:, 1] ** 2 * np.cos(3 * x[:, 2])


def sample(n, seed):
    rng = np.random.default_rng(seed)
    x, new = rng.uniform(size=(n, 3)), rng.uniform(size=(500, 3))
    return x, truth(x) + 0.1 * rng.normal(size=n), new


def fitted(x, y, ours):
    """A function from points to their means and deviations."""
    if ours:
        model = opgp.fit(x, y, kernel=MaternKernel(ard_num_dims=3))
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


def wide(rows, columns, outputs):
    rng = np.random.default_rng(0)
    latent = rng.uniform(size=(rows, 2))
    x = latent if columns == 2 else latent @ rng.normal(size=(2, columns))
    y = np.sin(latent @ rng.normal(0, 2, (2, outputs))) + 0.1 * rng.normal(size=(rows, outputs))
    return lambda: opgp.fit(x, y).search.steps


def main():
    only, names = arguments(__doc__).only, {"opgp": True, "scikit-learn": False}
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
