"""Ocean drifters and a magnetic field: python -m experiments.fields --data DIR."""

import resource
import time

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels

from .figures import options, panels, save


def rbf(lengthscale, sigma):
    kernel = ScaleKernel(RBFKernel()).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, sigma**2
    return kernel


def rmse(law, truth):
    return float(np.sqrt(((law.mean.numpy() - truth) ** 2).sum(1).mean()))


def drifter_blocks(folder, names):
    """For each left-out block: the authors' row of results, and training and test data."""
    results = pd.read_csv(folder / "drifters" / "reference_cv_results.csv")
    for row in results[results["dataset"].isin(names)].itertuples():
        table = pd.read_csv(folder / "drifters" / f"{row.dataset}.csv")
        x, y, out = (
            table[["x", "y"]].to_numpy(),
            table[["u", "v"]].to_numpy(),
            table["fold"] == row.fold,
        )
        yield row, x[~out], y[~out], x[out], y[out]


@torch.no_grad()
def replay(row, x, y, new, truth):
    """The block's error under the authors' hyperparameters."""
    if row.model == "helmholtz":
        kernel = kernels.Helmholtz(
            rbf(row.lengthscale_1, row.sigma_1), rbf(row.lengthscale_2, row.sigma_2)
        )
    else:
        kernel = kernels.Separable(
            rbf(row.lengthscale_1, 1.0), np.diag([row.sigma_1, row.sigma_2]) ** 2
        )
    data = opgp.Observations(x, y, noise=row.noise**2)
    return rmse(opgp.GaussianProcess(kernel).condition(data).predict(new), truth)


def drifters(folder):
    rows = []
    for row, x, y, new, truth in drifter_blocks(
        folder, ["lasersparse", "laserfull", "gladsparse", "gladfull"]
    ):
        found = {"data": row.dataset, "model": row.model, "authors": row.rmse}
        found["difference"] = abs(replay(row, x, y, new, truth) - row.rmse)
        if row.model == "helmholtz" and row.dataset != "gladfull":  # it takes a minute a block
            found["our fit"] = rmse(
                opgp.fit(x, y, kernel=kernels.Helmholtz(), mean=0.0).predict(new), truth
            )
        rows.append(found)
    summary = {"authors": "mean", "our fit": "mean", "difference": "max"}
    table = pd.DataFrame(rows).groupby(["data", "model"], sort=False).agg(summary)
    print(table.to_string(float_format="{:.4g}".format, na_rep=""), flush=True)


def magnetic_field(folder, out):
    """Every 50th reading of runs 1 to 4, at height 0, scored on all of run 5."""
    table = pd.read_csv(folder / "magnetic_field" / "invensense.csv").assign(z_m=0.0)
    train, test = table[table["run"] < 5][::50], table[table["run"] == 5]
    x, new = (part[["x_m", "y_m", "z_m"]].to_numpy() for part in (train, test))
    y, truth = (part[["bx", "by", "bz"]].to_numpy() for part in (train, test))
    flat = np.sqrt(((y.mean(0) - truth) ** 2).sum(1).mean())
    print(f"Run 5 from {len(x)} readings. The mean field: RMSE {flat:.3f}")
    models = {
        "curl-free": opgp.fit(x, y, kernel=kernels.CurlFree(MaternKernel())),
        "separable": opgp.fit(x, y, kernel=MaternKernel(1.5)),
    }
    for name, model in models.items():
        law = model.predict(new, noisy=True)
        covered = np.mean(np.abs(law.mean.numpy() - truth) < 1.96 * law.stddev.numpy())
        print(f"{name}: RMSE {rmse(law, truth):.3f}, coverage {covered:.3f}")
    east, north = np.meshgrid(*(np.linspace(x[:, i].min(), x[:, i].max(), 80) for i in (0, 1)))
    law = models["curl-free"].predict(
        np.column_stack([east.ravel(), north.ravel(), 0 * east.ravel()])
    )
    axes = panels(2)
    for each, values, title in zip(
        axes, (law.mean, law.stddev), ("Field strength", "Its deviation"), strict=True
    ):
        each.figure.colorbar(each.pcolormesh(east, north, values.norm(dim=1).view(80, 80)))
        each.plot(new[:, 0], new[:, 1], "w", linewidth=0.4)
        each.set(title=f"{title}, with run 5", xlabel="x, m", ylabel="y, m")
    save(axes, out / "magnetic_field.png")


def every_reading(folder):
    """Inducing points on all of runs 1 to 4, beside an exact fit to every 25th reading."""
    table = pd.read_csv(folder / "magnetic_field" / "invensense.csv").assign(z_m=0.0)
    x, y = table[["x_m", "y_m", "z_m"]].to_numpy(), table[["bx", "by", "bz"]].to_numpy()
    train = (table["run"] < 5).to_numpy()
    for step, solver in (1, opgp.solvers.Inducing()), (25, None):
        started, kernel = time.perf_counter(), kernels.CurlFree(MaternKernel())
        model = opgp.fit(x[train][::step], y[train][::step], kernel=kernel, solver=solver)
        seconds, error = time.perf_counter() - started, rmse(model.predict(x[~train]), y[~train])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{len(model.data)} readings: RMSE {error:.3f}, {seconds:.0f} s, {peak:.2f} GB")


def main():
    given = options(__doc__, data=True)
    every_reading(given.data)
    magnetic_field(given.data, given.out)
    drifters(given.data)


if __name__ == "__main__":
    main()
