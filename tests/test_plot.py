import io

import numpy as np
import pandas as pd
import pytest
from gpytorch.kernels import MaternKernel
from matplotlib import pyplot

import opgp
from opgp import plot, quantum
from tests.averaged import OUTLIER, averaged
from tests.catalogue import normal, points
from tests.reference import assert_close

NAMES = [r"$\broken{$", "_<b>hidden</b>"]


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def series():
    t = np.arange(200)
    y = np.sin(t / 20)[:, None] * [1, -5] + np.random.default_rng(0).normal(0, 0.2, (200, 2))
    y[50:90, 1] = np.nan
    table = pd.DataFrame(y, pd.date_range("2024-01-01", periods=200, tz="UTC"), NAMES)
    return table, opgp.fit(table.index, table, kernel=MaternKernel())


def drawn(figure):
    figure.savefig(io.BytesIO())  # names that were taken as markup would raise here
    return figure.axes


def test_predictions(series):
    table, model = series
    panels = drawn(plot.predictions(model, table.index[::-1], level=0.8))
    assert [panel.get_ylabel() for panel in panels] == NAMES
    law, (mean, data) = model.predict(table.index), panels[1].lines
    assert_close(mean.get_ydata(), law.mean[:, 1])
    assert (mean.get_xdata() == table.index.tz_localize(None)).all()
    assert len(data.get_ydata()) == 160
    band = panels[1].collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(law.interval(0.8)[1][:, 1].max())


def test_correlations_and_calibration(series):
    table, model = series
    signal, noise, _ = drawn(plot.correlations(model))
    assert signal.images[0].get_array()[0, 1] < -0.9 < -0.3 < noise.images[0].get_array()[0, 1]
    for data in (), (table.index, table[NAMES[::-1]]):
        (panel,) = drawn(plot.calibration(model, *data))
        assert [text.get_text() for text in panel.get_legend().get_texts()] == NAMES
        assert all(abs(line.get_ydata() - line.get_xdata()).max() < 0.12 for line in panel.lines)


def test_several_inputs_complex_outputs_and_fields():
    x = points(30)
    field = opgp.fit(x, x.flip(1) + 0.01 * normal(30, 2), kernel=opgp.kernels.CurlFree())
    arrows = drawn(plot.vector_field(field))[0].collections[1]
    assert np.abs(arrows.U - arrows.Y).max() < 0.1
    with pytest.raises(ValueError, match="along="):
        plot.predictions(field)
    axes = pyplot.subplots()[1]
    assert plot.predictions(field, along=1, outputs=[0], axes=axes) is axes.figure
    assert np.abs(axes.lines[0].get_ydata() - axes.lines[0].get_xdata()).max() < 0.1
    wave = opgp.fit(
        x[:, 0], (5j * x[:, 0]).exp() + 0.1 * normal(30, complex=True), kernel=MaternKernel()
    )
    assert len(drawn(plot.predictions(wave))[0].lines) == 4
    assert drawn(plot.correlations(wave)) and drawn(plot.calibration(wave))


def test_trajectories():
    t = np.linspace(0, 3, 7)
    kets = [np.kron([np.cos(s), np.sin(s)], [1, 0]) for s in t]
    states = quantum.fit_states(quantum.Measurements.from_states(t, kets, errors=0.01)).predict(t)
    first, second = drawn(plot.trajectories(states))
    assert np.abs(first.lines[0].get_ydata() - np.sin(2 * t)).max() < 0.05
    assert second.lines[2].get_ydata().min() > 0.95


def test_calibration_of_a_long_table_is_by_task(series):
    long = series[0].reset_index().melt("index", var_name="task")
    model = opgp.fit(long[["index", "task"]], long["value"], task="task", kernel=MaternKernel())
    for data in (), (long, long["value"]):
        (panel,) = drawn(plot.calibration(model, *data))
        assert [text.get_text() for text in panel.get_legend().get_texts()] == NAMES
        assert all(abs(line.get_ydata() - line.get_xdata()).max() < 0.12 for line in panel.lines)
    assert len(drawn(plot.predictions(model, outputs=NAMES[1]))[0].lines[1].get_ydata()) == 160


def test_outliers_are_marked():
    x = np.linspace(0, 5, 40)
    y = np.column_stack([np.sin(x), np.cos(x)]) + 0.03 * normal(40, 2).numpy()
    y[11, 1] = 25
    first, second = drawn(plot.predictions(opgp.fit(x, y, kernel=MaternKernel(), average=False)))
    assert [len(line.get_xdata()) for line in (*first.lines[1:], *second.lines[1:])] == [40, 39, 1]
    assert second.lines[-1].get_xydata().tolist() == [[x[11], 25]]
    case = averaged(aside=True)
    (marks,) = drawn(plot.vector_field(case.model, arrows=3))[0].lines
    assert_close(marks.get_xydata()[0], case.x[OUTLIER[0]])
