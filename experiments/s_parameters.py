"""Complex S-parameters from every fourth frequency: python -m experiments.s_parameters --data DIR.

The measurements ship with scikit-rf. `fit` has its defaults, but for the row without noise.
"""

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

import opgp

from .figures import options, panels, save

DEVICES = {"active two-port": "active_2port_190ghz", "passive four-port": "passive_4port_e5071b"}


def estimates(frequency, s, new):
    d = s.shape[1]
    parts = opgp.fit(frequency, np.hstack([s.real, s.imag])).predict(new).mean.numpy()
    return {
        "complex GP": opgp.fit(frequency, s).predict(new).mean.numpy(),
        "complex GP, no noise": opgp.fit(frequency, s, excess_noise=False)
        .predict(new)
        .mean.numpy(),
        "real GP on both parts": parts[:, :d] + 1j * parts[:, d:],
        "cubic spline": CubicSpline(frequency, s)(new),
    }


def main():
    given, axes, rows = options(__doc__, data=True), panels(2), {}
    for each, (device, name) in zip(axes, DEVICES.items(), strict=True):
        table = pd.read_csv(given.data / "s_parameters" / f"{name}.csv").to_numpy()
        frequency, s = table[:, 0], table[:, 1::2] + 1j * table[:, 2::2]
        held = np.arange(len(s)) % 4 != 0
        rows[device] = {}
        for method, values in estimates(frequency[~held], s[~held], frequency[held]).items():
            squares = np.abs(values - s[held]) ** 2
            rows[device][method] = np.sqrt(squares.mean())
            each.semilogy(
                frequency[held] / 1e9, np.sqrt(squares.mean(1)), ".", markersize=3, label=method
            )
        each.set(title=device, xlabel="GHz", ylabel="RMS error over the parameters")
    axes[0].legend()
    print("RMS error at the other frequencies:")
    print(pd.DataFrame(rows).to_string(float_format="{:.5f}".format))
    save(axes, given.out / "s_parameters.png")


if __name__ == "__main__":
    main()
