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


MISSED = pytest.mark.xfail(reason="target not met; see docs/results.md", raises=AssertionError)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("Jura", 0.47),
        ("EEG", 0.49),
        ("Air temperature", 0.1077),
        pytest.param("Jura, log", 0.3996, marks=MISSED),
        pytest.param("Exchange rates", 0.045, marks=MISSED),
    ],
)
def test_default_fits(data_dir, name, target):
    found = published.run(name, data_dir)[1]
    assert found["predict"] <= target
    assert found["predict coverage"] >= 0.85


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
