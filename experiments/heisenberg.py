"""Bond correlations from classical shadows: python -m experiments.heisenberg --data DIR."""

import time

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import opgp
from opgp import kernels, quantum

from .figures import options

SNAPSHOTS = 500


def bonds(folder, rows):
    """Couplings, estimates from shadows, the true correlations, and the lattice's kernel."""
    table = np.load(folder / "heisenberg_shadows" / f"heisenberg_{rows}x5.npz")
    samples, edges, sites = table["samples"][:, :SNAPSHOTS], table["edges"], np.arange(5 * rows)
    data = quantum.Measurements.from_shadows(
        table["couplings"], samples % 2, samples // 2, bases="XYZ"
    )
    # The label of Lewis et al. is the classical estimate of (XX + YY + ZZ) / 3.
    operators = [
        {"".join(letter if site in edge else "I" for site in sites): 1 / 3 for letter in "XYZ"}
        for edge in edges
    ]
    columns = [table["pairs"].tolist().index(sorted(edge)) for edge in edges.tolist()]
    kernel = kernels.Lattice(np.column_stack(divmod(sites, 5)), edges)
    return data.local_observables(operators, estimator="shadow"), table["xx"][:, columns], kernel


def run(folder, rows):
    started = time.perf_counter()
    found, truth, kernel = bonds(folder, rows)
    train, test = train_test_split(np.arange(len(truth)), test_size=0.5, random_state=0)
    model = opgp.fit(
        found.s[train], found.values[train], noise=found.variances[train], kernel=kernel
    )
    law = model.predict(found.s[test])
    lower, upper = (bound.numpy() for bound in law.interval(0.95))
    return {
        "lattice": f"{rows}x5",
        "RMSE": np.sqrt(((law.mean.numpy() - truth[test]) ** 2).mean(0)).mean(),
        "coverage": np.mean((lower <= truth[test]) & (truth[test] <= upper)),
        "seconds": time.perf_counter() - started,
    }


def main():
    folder = options(__doc__, data=True).data
    print(pd.DataFrame([run(folder, rows) for rows in (4, 5, 6)]).round(4).to_string(index=False))


if __name__ == "__main__":
    main()
