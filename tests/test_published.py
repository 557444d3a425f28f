"""Figures that others published, and our accuracy targets, on the real data."""

import pytest

from experiments import curves, driven, fields, forecasts, hardware, heisenberg, published
from opgp import quantum


def test_the_scores_of_the_raw_ensembles(data_dir):
    assert forecasts.published_scores(data_dir) == pytest.approx((1.321034, 1.590730), abs=1e-6)


def test_the_drifters_under_the_authors_hyperparameters(data_dir):
    blocks = list(fields.drifter_blocks(data_dir, ["lasersparse", "laserfull", "gladsparse"]))
    assert len(blocks) == 60
    assert max(abs(fields.replay(*block) - block[0].rmse) for block in blocks) < 1e-3


def test_tecator(data_dir):
    assert curves.tecator(data_dir)["test RMSE"].iloc[0] <= 0.52


@pytest.mark.parametrize(
    ("name", "target", "missed"),
    [
        ("Jura", 0.47, {}),
        ("EEG", 0.27, {"error": 0.3}),
        ("Air temperature", 0.045, {}),
        ("Jura, log", 0.3996, {}),
        ("Exchange rates", 0.045, {"error": 0.05, "coverage": 0.78}),
    ],
)
def test_default_fits(data_dir, name, target, missed):
    """`missed` has a looser bound for each target that docs/results.md reports as not met.

    The expected failure is strict: the test fails if another target is missed, if a looser bound
    is broken, or if a missed target is met. Both figures are judged on one fit, as fits are slow.
    """
    found = published.run(name, data_dir)[1]
    error, coverage = found["predict"], found["predict coverage"]
    assert error <= missed.get("error", target)
    assert coverage >= missed.get("coverage", 0.88)
    met = {"error": error <= target, "coverage": coverage >= 0.88}
    assert not any(met[figure] for figure in missed), "A target is now met; take it out of missed."
    if missed:
        pytest.xfail(f"the target for {' and '.join(missed)} is not met; see docs/results.md")


@pytest.mark.parametrize(
    ("name", "metric", "target"), [("airline", "RMSE", 35), ("motorcycle", "NLPD", 0.42)]
)
def test_series(data_dir, name, metric, target):
    rows = list(published.SETS[name](data_dir))
    assert sum(row[metric] for row in rows) <= target * len(rows)
    assert sum(row["coverage"] for row in rows) >= 0.88 * len(rows)


def test_heisenberg_bonds_from_shadows(data_dir):
    found = heisenberg.run(data_dir, 4)
    assert found["RMSE"] <= 0.05
    assert 0.9 <= found["coverage"] <= 0.98


def test_excess_noise_restores_coverage_on_hardware(data_dir):
    (series,) = hardware.rigetti(data_dir)
    rank = series.s.argsort().argsort()
    train, test = rank % 4 == 0, rank % 4 == 2
    law = quantum.fit_states(series.data(train)).predict(series.s[test])
    law = law.expect(series.operators, noise=series.variances[test])
    assert driven.covered(law, series.values[test]) >= 0.9
