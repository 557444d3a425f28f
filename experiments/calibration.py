"""Coverage of the default fit with few points: python -m experiments.calibration [--first SEED]."""

import argparse

import numpy as np

import opgp

FUNCTIONS = [
    (1, lambda x: np.sin(6 * x[:, 0])),
    (1, lambda x: (6 * x[:, 0] - 2) ** 2 * np.sin(12 * x[:, 0] - 4) / 5),
    (1, lambda x: np.exp(3 * x[:, 0]) / 6),
    (1, lambda x: 0 * x[:, 0]),
    (2, lambda x: np.sin(4 * x[:, 0]) + 2 * x[:, 1] ** 2),
    (2, lambda x: 3 * np.exp(-8 * ((x - 0.4) ** 2).sum(1))),
    (3, lambda x: 4 * x[:, 0] * x[:, 1] + 0.2 * x[:, 2]),
    (4, lambda x: np.sin(7 * x[:, 0]) + x[:, 3]),
]


def coverage(seed, n):
    """Of 95% intervals of the function at 100 points, with the average and without."""
    rng, (p, function) = np.random.default_rng(seed), FUNCTIONS[seed % len(FUNCTIONS)]
    x, new, noise = rng.random((n, p)), rng.random((100, p)), (0.03, 0.3)[seed // 8 % 2]
    model = opgp.fit(x, function(x) + noise * rng.normal(size=n))
    laws = model.predict(new), model.process.detach().predict(new)
    return [np.mean(abs(p.mean.numpy() - function(new)) < 1.96 * p.stddev.numpy()) for p in laws]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1000)
    first = parser.parse_args().first
    for n in 5, 10, 25:
        shares = np.array([coverage(seed, n) for seed in range(first, first + 96)])
        means, tenths = shares.mean(0), np.quantile(shares, 0.1, 0)
        for name, mean, tenth in zip(("average", "best model"), means, tenths, strict=True):
            print(f"n={n}, {name}: coverage {mean:.3f}, tenth percentile {tenth:.2f}", flush=True)


if __name__ == "__main__":
    main()
