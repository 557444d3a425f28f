"""Ensemble scores, and regression on ensembles: python -m experiments.forecasts --data DIR."""

import numpy as np
import pandas as pd
from gpytorch.kernels import MaternKernel
from scipy.stats import norm

import opgp
from opgp import stats
from opgp.kernels import Radial, distances, profiles

from .figures import options


def rain(folder):
    """Members and outcomes for training and for testing, as in Jordan, Krüger and Lerch."""
    table = pd.read_csv(folder / "rain_innsbruck" / "rain_innsbruck.csv", index_col="date") ** 0.5
    table = table[table.iloc[:, 1:].std(axis=1) > 0]
    parts = table.loc[:"2004-11-30"], table.loc["2005-01-01":]
    return [(part.iloc[:, 1:].to_numpy(), part["obs"].to_numpy()) for part in parts]


def published_scores(folder):
    table = pd.read_csv(folder / "temperature_ensemble" / "srft.csv").query("date == 2004013100")
    temperature = stats.crps(table.loc[:, "CMCG":].to_numpy(), table["observation"].to_numpy())
    return stats.crps(*rain(folder)[1]).mean().item(), temperature.mean().item()


def main():
    folder = options(__doc__, data=True).data
    print(
        "CRPS of the raw ensembles: rain {:.6f}, temperature {:.6f}".format(
            *published_scores(folder)
        )
    )
    (x, y), (new, truth) = rain(folder)

    def summary(members):
        return np.column_stack([members.mean(1), members.std(1)])

    for name, kernel, read in [
        ("Monge", Radial(distances.Monge(), profiles.RationalQuadratic()), np.asarray),
        (
            "mean embedding",
            Radial(distances.MeanEmbedding(), profiles.RationalQuadratic()),
            np.asarray,
        ),
        ("mean and deviation", MaternKernel(ard_num_dims=2), summary),
    ]:
        law = opgp.fit(read(x), y, kernel=kernel).predict(read(new), noisy=True)
        levels = (np.arange(500) + 0.5) / 500
        quantiles = law.mean.numpy()[:, None] + law.stddev.numpy()[:, None] * norm.ppf(levels)
        cut = stats.crps(quantiles.clip(min=0), truth).mean()
        print(
            f"{name:<20} CRPS {stats.crps(law, truth).mean():.4f}, cut at zero {cut:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
