"""Regression on spectra, and tests on curves: python -m experiments.curves --data DIR."""

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp import stats
from opgp.kernels import Radial, distances, profiles

from .figures import options


def tecator(folder):
    """Fat from absorbance, trained on sets C and M and scored on T. Problem picks the kernel."""
    table = pd.read_csv(folder / "tecator" / "tecator.csv")
    test = table[table["subset"] == "T"]
    # Some samples are listed twice; a copy is no second measurement.
    train = table[table["subset"] != "T"].drop_duplicates(table.columns[1:].tolist())
    nodes = np.linspace(850, 1050, 100)
    candidates = {
        "L²": (0, distances.Hilbert(nodes)),
        "first derivative": (0, distances.Derivative(nodes, 1)),
        "second derivative": (0, distances.Derivative(nodes, 2)),
        "covariance form of second differences": (
            2,
            distances.CovarianceForm(nodes[1:-1], MaternKernel()),
        ),
    }
    rows = {}
    for name, (order, distance) in candidates.items():
        x, new = (np.diff(part.loc[:, "a1":].to_numpy(), order) for part in (train, test))
        model = opgp.fit(x, train["fat"], kernel=Radial(distance, profiles.Matern()))
        errors = model.predict(new).mean.numpy() - test["fat"]
        rows[name] = {
            "score": model.search.trials[0].score,
            "test RMSE": np.sqrt(np.mean(errors**2)),
        }
    return pd.DataFrame(rows).T.sort_values("score", ascending=False)


def groups(folder):
    growth = pd.read_csv(folder / "growth" / "growth.csv", index_col="sex")
    ages = [float(name.removeprefix("age_")) for name in growth]
    dti = (
        pd.read_csv(folder / "dti" / "dti.csv", index_col="case")
        .query("visit == 1")
        .loc[:, "cca1":"cca93"]
        .dropna()
    )
    return {
        "growth": (growth.loc["F"].to_numpy(), growth.loc["M"].to_numpy(), ages),
        "dti": (dti.loc[1].to_numpy(), dti.loc[0].to_numpy(), np.linspace(0, 1, 93)),
    }


def level_and_power(folder, repeats=1000):
    """How often the test rejects at 5%: on two draws from one group, and on one from each."""
    rng, rows = np.random.default_rng(0), {}
    for name, (first, second, nodes) in groups(folder).items():
        kernel, generator = Radial(distances.Hilbert(nodes)), torch.Generator().manual_seed(0)
        for size in (5, 10, 20):
            rejected = []
            for _ in range(repeats):
                a, b = rng.permutation(first), rng.permutation(second)
                tests = (
                    stats.two_sample_test(
                        a[:size], other, kernel=kernel, permutations=199, generator=generator
                    )
                    for other in (a[-size:], b[:size])
                )
                rejected.append([test.pvalue <= 0.05 for test in tests])
            rows[name, size] = dict(zip(("level", "power"), np.mean(rejected, 0), strict=True))
    return pd.DataFrame(rows).T


def main():
    folder = options(__doc__, data=True).data
    print("Tecator, best training score first:", tecator(folder).round(3), sep="\n", flush=True)
    print("Rejections at 5%, by curves in each sample:", level_and_power(folder), sep="\n")


if __name__ == "__main__":
    main()
