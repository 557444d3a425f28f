"""Precipitation curves from temperature curves: python -m experiments.precipitation --data DIR.

Each of 35 Canadian stations is predicted from the other 34. Lengthscale, curve smoothness and
penalty are chosen by leave-one-out among those 34. The data are Ramsay and Silverman's.
"""

from itertools import product

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import LinearKernel, MaternKernel

import opgp
from opgp import kernels

from .figures import options, panels, save

YEAR = kernels.Grid((np.arange(365) + 0.5) / 365, weights=np.full(365, 1 / 365))
PENALTIES = torch.logspace(-5, 1, 13)


def matern(lengthscale):
    kernel = MaternKernel().double()
    kernel.lengthscale = lengthscale
    return kernel


MODELS = {
    "Matérn-5/2 on L²": lambda: [matern(length) for length in (0.5, 1.0, 2.0, 4.0)],
    "linear": lambda: [LinearKernel().double()],
}


def predict(bases, x, y, new):
    centre, size = x.mean(0), YEAR.norm(x - x.mean(0)).square().mean().sqrt()
    x, new = ((curves - centre) * YEAR.weights.sqrt() / size for curves in (x, new))
    data = opgp.Observations(x, y - y.mean(0))
    paths = [
        opgp.ridge_path(
            kernels.Separable(base, kernels.Integral(YEAR, matern(width))), data, PENALTIES
        )
        for base, width in product(bases, (0.05, 0.2))
    ]
    return y.mean(0) + min(paths, key=lambda path: path.loo_errors.min()).best().predict(new)[0]


def main():
    given = options(__doc__, data=True)
    temperature, rain = (
        pd.read_csv(given.data / "canadian_weather" / f"{name}.csv", index_col="station")
        for name in ("temperature", "precipitation")
    )
    x, y = (
        torch.tensor(temperature.to_numpy()),
        torch.tensor(rain.replace(0, 0.05).to_numpy()).log10(),
    )
    folds = [torch.arange(len(x)) != i for i in range(len(x))]
    curves = {
        name: torch.stack([predict(bases(), x[rest], y[rest], x[~rest]) for rest in folds])
        for name, bases in MODELS.items()
    }
    curves["mean curve"] = torch.stack([y[rest].mean(0) for rest in folds])
    errors = pd.DataFrame({name: YEAR.norm(c - y) for name, c in curves.items()}, index=rain.index)
    print("L² error of log10 precipitation, over the stations:")
    print(errors.agg(["mean", "sem", "median"]).to_string(float_format="{:.4f}".format))
    print(
        "Stations where the first beats the second:", (errors.iloc[:, 0] < errors.iloc[:, 1]).sum()
    )

    axes = panels(3)
    for each, station in zip(axes, ("Montreal", "Edmonton"), strict=False):
        row = rain.index.get_loc(station)
        each.plot(y[row], ".", color="0.7", markersize=3)
        for name, values in curves.items():
            each.plot(values[row], label=name, linewidth=0.6 if name == "mean curve" else 1.2)
        each.set(title=station, xlabel="day", ylabel="log10 precipitation, mm")
    axes[0].legend()
    axes[2].plot(errors["linear"], errors.iloc[:, 0], "o")
    axes[2].axline((0.2, 0.2), slope=1, color="0.7")
    axes[2].set(xlabel="error, linear", ylabel="error, Matérn", title="All 35 stations")
    save(axes, given.out / "precipitation.png")


if __name__ == "__main__":
    main()
