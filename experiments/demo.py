"""Fills three hidden months of Seattle's daily minimum temperature from the other outputs.

The table is NOAA's record for 2012 to 2015, as shipped by the vega-datasets package.
"""

import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from vega_datasets import local_data

import opgp

OUTPUTS = ["temp_min", "temp_max", "precipitation", "wind"]
PLOT = Path("results/demo.png")


def main():
    table = local_data.seattle_weather()
    table = table[table["date"].dt.year >= 2014]
    days = (table["date"] - table["date"].min()).dt.days.to_numpy()
    hidden = table["date"].between("2015-03-01", "2015-05-31").to_numpy()
    truth = table[OUTPUTS[0]].to_numpy()
    y = table[OUTPUTS].to_numpy(copy=True)
    y[hidden, 0] = np.nan
    print(f"{len(y)} days of {', '.join(OUTPUTS)}; {hidden.sum()} days of {OUTPUTS[0]} hidden.\n")

    figure = Figure(figsize=(9, 6), layout="constrained")
    lines = [f"{'':<18}{'RMSE, °C':>10}{'95% coverage':>14}{'fit, s':>8}"]
    contenders = {"All outputs": y, "Independent GP": y[:, :1]}
    for axes, (name, values) in zip(
        figure.subplots(2, sharey=True), contenders.items(), strict=True
    ):
        started = time.perf_counter()
        model = opgp.fit(days, values)
        seconds = time.perf_counter() - started
        if values is y:
            print(model, end="\n\n")
        filled = model.fill()
        mean, lower, upper = (part.numpy()[hidden, 0] for part in (filled.mean, *filled.interval()))
        error = np.sqrt(np.mean((mean - truth[hidden]) ** 2))
        covered = np.mean((lower <= truth[hidden]) & (truth[hidden] <= upper))
        lines.append(f"{name:<18}{error:>10.2f}{covered:>14.0%}{seconds:>8.1f}")

        dates, near = table["date"], table["date"].between("2014-12-01", "2015-08-31") & ~hidden
        axes.fill_between(dates[hidden], lower, upper, alpha=0.25, label="95% interval")
        axes.plot(dates[hidden], mean, label="prediction")
        axes.plot(dates[near], truth[near], ".", color="0.5", label="observed")
        axes.plot(dates[hidden], truth[hidden], ".", color="C3", label="hidden")
        axes.set(title=f"{name}: RMSE {error:.2f} °C", ylabel="daily minimum, °C")
    axes.legend(loc="lower right", ncols=2)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=120)
    print(*lines, f"\nSaved {PLOT}", sep="\n")


if __name__ == "__main__":
    main()
