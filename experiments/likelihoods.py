"""Labels, counts and heavy tails on published data, beside scikit-learn.

python -m experiments.likelihoods --data DIR [--only NAME ...] [--folds K]
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from gpytorch.kernels import RBFKernel
from scipy import stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from sklearn.linear_model import LogisticRegressionCV, PoissonRegressor
from sklearn.model_selection import GridSearchCV, KFold

import opgp

from .published import tables

LABELS = {
    "ionosphere": ("ionosphere/ionosphere.csv", "Class"),
    "pima768": ("pima/pima768.csv", "diabetes"),
    "crabs": ("crabs/crabs.csv", "sex"),
    "sonar": ("sonar/sonar.csv", "Class"),
}


def folds(x, count=10):
    """Seeded folds, with x standardised on the training rows."""
    for train, test in KFold(count, shuffle=True, random_state=0).split(x):
        deviation = x[train].std(0)
        yield (x - x[train].mean(0)) / np.where(deviation > 0, deviation, 1), train, test


def timed(job):
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def ours(x, y, new, **options):
    return opgp.fit(x, y, likelihood="bernoulli", **options).predict(new).mean.numpy()


def peer(x, y, new):
    kernel = kernels.ConstantKernel() * kernels.RBF(x.shape[1] ** 0.5)
    return GaussianProcessClassifier(kernel).fit(x, y).predict_proba(new)[:, 1]


def classification(name, folder):
    """Information in bits, as Kuss and Rasmussen (2005) define it."""
    path, label = LABELS[name]
    table = pd.read_csv(folder / path)
    y = pd.factorize(table.pop(label), sort=True)[0]
    ways = {"opgp": partial(ours, kernel=RBFKernel()), "scikit-learn": peer, "search": ours}
    for x, train, test in folds(pd.get_dummies(table, drop_first=True).to_numpy(float)):
        row, entropy = {}, stats.bernoulli(y[train].mean()).entropy()
        for way, predict in ways.items():
            chances, seconds = timed(partial(predict, x[train], y[train], x[test]))
            bits = (stats.bernoulli(chances).logpmf(y[test]).mean() + entropy) / np.log(2)
            row |= {f"{way} bits": bits, f"{way} seconds": seconds}
        yield row


def score(x, y, train, test, likelihood, **options):
    model = opgp.fit(x[train], y[train], likelihood=likelihood, **options)
    return model.predict(x[test], noisy=True).log_density(y[test]).mean().item()


def boston(folder):
    data = np.load(folder / "uci" / "boston.npz")
    y = stats.zscore(data["y"])
    for x, train, test in folds(data["X"]):
        kernel = RBFKernel(ard_num_dims=x.shape[1])
        yield {
            name: score(x, y, train, test, name, kernel=kernel) for name in ("student", "gaussian")
        }


def logistic(x, y, train, test):
    model = LogisticRegressionCV(scoring="neg_log_loss").fit(x[train], y[train])
    return stats.bernoulli(model.predict_proba(x[test])[:, 1]).logpmf(y[test]).mean()


def poisson(x, y, train, test):
    alphas = {"alpha": np.logspace(-2, 3, 6)}
    search = GridSearchCV(PoissonRegressor(), alphas, scoring="neg_mean_poisson_deviance")
    rates = search.fit(x[train], y[train]).predict(x[test])
    return stats.poisson(rates).logpmf(y[test]).mean()


def compared(x, y, train, test, likelihood, regression):
    """The mean log probability of a held-out value."""
    joint, seconds = timed(lambda: score(x, y, train, test, likelihood))
    return {
        "joint": joint,
        "independent": np.mean([score(x, one, train, test, likelihood) for one in y.T]),
        "regression": np.mean([regression(x, one, train, test) for one in y.T]),
        "joint seconds": seconds,
    }


def emotions(folder):
    table = pd.read_csv(folder / "emotions" / "emotions.csv")
    train, targets = (table.pop("split") == "train").to_numpy(), table.filter(like="target_")
    x = table.drop(columns=targets.columns).to_numpy()
    x = (x - x[train].mean(0)) / x[train].std(0)
    yield compared(x, targets.to_numpy(), train, ~train, "bernoulli", logistic)


def species(name, likelihood, folder):
    table = pd.read_csv(folder / name / f"{name}.csv")
    counts = table.filter(like="count_")
    inputs = pd.get_dummies(table.drop(columns=counts.columns)).to_numpy(float)
    for x, train, test in folds(inputs, 5):
        yield compared(x, counts.to_numpy(), train, test, likelihood, poisson)


def series(folder):
    """100,000 simulated counts, with the coverage of the true rate."""
    random, t = np.random.default_rng(0), np.arange(100_000.0)
    rate = np.exp(0.5 + np.sin(t / 300) + 0.5 * np.sin(t / 1700 + 1) ** 3)
    model, seconds = timed(lambda: opgp.fit(t, random.poisson(rate), likelihood="poisson"))
    (lower, upper), later = timed(lambda: model.predict(t).interval())
    covered = ((lower.numpy() <= rate) & (rate <= upper.numpy())).mean()
    yield {"fit seconds": seconds, "predict seconds": later, "coverage": covered}


SETS = {
    **{name: partial(classification, name) for name in LABELS},
    "boston": boston,
    "emotions": emotions,
    "spiders": partial(species, "spiders", "poisson"),
    "spiders, negative binomial": partial(species, "spiders", "negative-binomial"),
    "mites": partial(species, "mites", "poisson"),
    "series": series,
}


def main():
    warnings.filterwarnings("ignore", module="sklearn")
    for name, rows in tables(__doc__, SETS):
        print(f"{name:28}{', '.join(f'{k} {v:.3f}' for k, v in rows.mean().items())}", flush=True)


if __name__ == "__main__":
    main()
