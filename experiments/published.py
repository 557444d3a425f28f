"""Default fits on the published splits.

python -m experiments.published --data DIR [--only NAME ...] [--folds K]
"""

import argparse
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import opgp


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # the whole table
    hidden: np.ndarray  # the test values of y
    metric: str


def jura(folder):
    table = pd.read_csv(folder / "jura" / "jura.csv")
    hidden = np.zeros((len(table), 3), dtype=bool)
    hidden[:, 0] = table["split"] != "train"
    y = table[["Cd", "Ni", "Zn"]].to_numpy()
    return Split(table[["x_km", "y_km"]].to_numpy(), y, hidden, "MAE")


def exchange(folder):
    table = pd.read_csv(folder / "fx2007" / "fx2007.csv")
    names = [name for name in table.columns[2:] if not name.startswith("test_")]
    hidden = table.reindex(columns=[f"test_{name}" for name in names]).to_numpy() == 1
    return Split(table["day"].to_numpy(), table[names].to_numpy(), hidden, "SMSE-train")


def eeg(folder):
    table = pd.read_csv(folder / "eeg" / "eeg.csv")
    names = ["F3", "F4", "F5", "F6", "FZ", "F1", "F2"]
    hidden = np.outer(table["test"] == 1, np.isin(names, ["FZ", "F1", "F2"]))
    return Split(table["time_s"].to_numpy(), table[names].to_numpy(), hidden, "SMSE-test")


def air_temperature(folder):
    table = pd.read_csv(folder / "air_temperature" / "air_temperature.csv")
    names = ["bramblemet", "cambermet", "chimet", "sotonmet"]
    y = table[names].to_numpy()
    hidden = table.reindex(columns=[f"test_{name}" for name in names]).to_numpy() == 1
    return Split(table["x_day"].to_numpy(), y, hidden & ~np.isnan(y), "SMSE-train")


TASKS = {
    "Jura": (jura, None),
    "Jura, log": (jura, "log"),
    "Exchange rates": (exchange, None),
    "EEG": (eeg, None),
    "Air temperature": (air_temperature, None),
}


def error(split, estimate):
    """The split's metric for each test output, averaged."""
    scores = []
    for column in np.flatnonzero(split.hidden.any(0)):
        rows = split.hidden[:, column]
        truth, miss = split.y[rows, column], (split.y - estimate)[rows, column]
        centre = np.nanmean(split.y[~rows, column]) if "train" in split.metric else truth.mean()
        smse = np.mean(miss**2) / np.mean((truth - centre) ** 2)
        scores.append(np.abs(miss).mean() if split.metric == "MAE" else smse)
    return float(np.mean(scores))


def run(name, folder):
    load, transform = TASKS[name]
    split = load(folder)
    started = time.perf_counter()
    model = opgp.fit(split.x, np.where(split.hidden, np.nan, split.y), transform=transform)
    seconds = time.perf_counter() - started
    row = {"data": name, "metric": split.metric}
    for way, law in {"predict": model.predict(split.x, noisy=True), "fill": model.fill()}.items():
        lower, upper = (bound.numpy() for bound in law.interval(0.95))
        row[way] = error(split, law.median.numpy())
        row[f"{way} coverage"] = ((lower <= split.y) & (split.y <= upper))[split.hidden].mean()
    return model, {**row, "seconds": seconds, "kernel": model.search.chosen}


def held_out(x, y, test):
    """The law of the test rows, given the others; and their coverage, and the seconds."""
    started = time.perf_counter()
    model = opgp.fit(x[~test], y[~test])
    law = model.predict(x[test], noisy=True)
    lower, upper = (bound.numpy() for bound in law.interval(0.95))
    covered = ((lower <= y[test]) & (y[test] <= upper)).mean()
    seconds = time.perf_counter() - started
    return law, {"coverage": covered, "seconds": seconds, "kernel": model.search.chosen}


def regression(x, y, tests):
    for test in tests:
        law, row = held_out(x, y, test)
        rmse = np.sqrt(np.mean((law.mean.numpy() - y[test]) ** 2))
        yield {"RMSE": rmse, "NLPD": -law.log_density(y[test]).mean().item(), **row}


def airline(folder):
    y = pd.read_csv(folder / "airline" / "airline.csv")["passengers"].to_numpy(float)
    return regression(1949 + np.arange(144) / 12, y, [np.arange(144) >= 100])


def carbon(folder):
    table = pd.read_csv(folder / "mauna_loa" / "noaa_monthly.csv")[:732]
    return regression(*table[["decimal_year", "co2_ppm"]].to_numpy().T, [np.arange(732) >= 545])


def motorcycle(folder):
    table = pd.read_csv(folder / "motorcycle" / "motorcycle.csv")
    values = table[["times", "accel"]].to_numpy()
    values, folds = (values - values.mean(0)) / values.std(0), table["fold4"].to_numpy()
    used = ~np.isnan(folds)
    return regression(*values[used].T, (folds[used] == fold for fold in range(4)))


def uci(name, folder):
    data = np.load(folder / "uci" / f"{name}.npz")
    rows = np.arange(len(data["y"]))
    return regression(data["X"], data["y"], (np.isin(rows, test) for test in data["test_index"]))


def mulan(name, folder):
    """Letters are categories, and an empty input gets the mean of the training rows."""
    table = pd.read_csv(folder / "mulan" / f"{name}.csv")
    targets = table.filter(like="target_")
    x, y = table.drop(columns=[*targets, "fold"]), targets.to_numpy(float)
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    for fold in range(10):
        test = (table["fold"] == fold).to_numpy()
        law, row = held_out(x.fillna(x[~test].mean(numeric_only=True)), y, test)
        squares = (
            ((y[test] - guess) ** 2).sum(0) for guess in (law.mean.numpy(), y[~test].mean(0))
        )
        yield {"aRRMSE": np.sqrt(np.divide(*squares)).mean(), **row}


def gaps(name, folder):
    row = run(name, folder)[1]
    scores = {row["metric"]: row["predict"], "coverage": row["predict coverage"]}
    yield {**scores, "seconds": row["seconds"], "kernel": row["kernel"]}


MULAN = "andro edm enb jura slump sf1 sf2 wq scpf atp1d atp7d oes10 oes97"
SETS = {
    **{name: partial(gaps, name) for name in TASKS},
    "airline": airline,
    "CO2": carbon,
    "motorcycle": motorcycle,
    **{name: partial(mulan, name) for name in MULAN.split()},
    **{name: partial(uci, name) for name in ("yacht", "energy", "concrete", "boston", "wine_red")},
}


def tables(description, sets):
    """Each set that the command line chooses, with a table of its folds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--only", nargs="*", default=sets, choices=sets)
    parser.add_argument("--folds", type=int, help="the most folds or splits of each set")
    options = parser.parse_args()
    for name in options.only:
        yield name, pd.DataFrame(islice(sets[name](options.data), options.folds))


def main():
    for name, rows in tables(__doc__, SETS):
        scores = (f"{key} {value:.4g}" for key, value in rows.mean(numeric_only=True).items())
        print(f"{name:16}{', '.join(scores)}; mostly {rows['kernel'].mode()[0]}", flush=True)


if __name__ == "__main__":
    main()
