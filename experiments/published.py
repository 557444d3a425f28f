"""Default fits on the published splits: python -m experiments.published --data DIR."""

import argparse
import time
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    folder = parser.parse_args().data
    rows = [run(name, folder)[1] for name in TASKS]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
