"""DataFrames give the result of clean arrays, or an error that names the column."""

import cProfile
import dataclasses
import datetime
import decimal
import pstats

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp.data.schema import Schema
from tests.reference import assert_close

RNG = np.random.default_rng(0)
X = np.column_stack([np.arange(30.0), RNG.integers(5, size=30)])
Y = np.column_stack([10 * np.sin(X[:, 0] / 4), X[:, 1] + np.cos(X[:, 0] / 4)])
Y = (Y + RNG.normal(0, [1, 0.2], (30, 2))).round(2)
Y[3:8, 1] = np.nan
INPUTS, OUTPUTS = ["day", "dose"], ["size", "$mass_"]
TABLE = pd.DataFrame(np.hstack([X, Y]), columns=INPUTS + OUTPUTS, index=np.arange(30)[::-1] + 100)
HOURS = pd.date_range(
    "2024-03-20", periods=30, freq="24h", tz="Europe/Berlin"
)  # over a clock change


def fit(*args, **options):
    return opgp.fit(*args, kernel=MaternKernel(ard_num_dims=2), **options)


@pytest.fixture(scope="module")
def clean():
    return fit(X, Y).predict(X[:4])


@pytest.fixture(scope="module")
def model():
    return fit(TABLE[INPUTS], TABLE[OUTPUTS])


FORMS = {
    "pandas": lambda: TABLE,
    "nullable": TABLE.convert_dtypes,
    "arrow": lambda: TABLE.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda: TABLE.convert_dtypes().astype(object),
    "decimals": lambda: TABLE.assign(size=[decimal.Decimal(str(v)) for v in Y[:, 0]]),
    "times": lambda: TABLE.assign(day=HOURS.tz_convert("UTC").tz_localize(None)),
    "time zone": lambda: TABLE.assign(day=HOURS),
    "seconds": lambda: TABLE.assign(day=HOURS.as_unit("s")),
    "dates": lambda: TABLE.assign(day=[datetime.date(1500, 1, 1 + i) for i in range(30)]),
    "durations": lambda: TABLE.assign(day=HOURS - HOURS[0]),
}


@pytest.mark.parametrize("convert", [lambda t: t, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.parametrize("form", FORMS)
def test_tables_as_users_hold_them(form, convert, clean):
    table = convert(FORMS[form]())
    law = fit(table[INPUTS], table[OUTPUTS]).predict(table[table.columns[::-1]].head(4))
    assert_close(law.mean, clean.mean)
    frame = law.to_frame("stddev")
    assert type(frame) is type(table)
    assert list(frame.columns) == list(law.names) == OUTPUTS
    assert_close(frame.to_numpy().copy(), clean.stddev)


def test_names_and_the_index_are_carried(model):
    assert model.predict(TABLE[5:7]).to_frame("upper").index.tolist() == [124, 123]
    assert model.fill().to_frame()["size"].equals(TABLE["size"])
    assert model.loo().to_frame().isna().equals(TABLE[OUTPUTS].isna())
    assert "day, dose" in str(model) and "size, $mass_" in str(model)
    assert_close(model.predict(X).mean, model.predict(TABLE).mean)


def test_update_and_noise_match_columns_by_name():
    noise = pd.DataFrame({"$mass_": 0.01, "size": 4.0}, index=TABLE.index)
    expected = fit(X, Y, noise=[4.0, 0.01]).update(X[:1], [[np.nan, 9]], noise=[[0, 0.5]])
    new = TABLE[:1].assign(**{"$mass_": 9.0})
    for given in noise, noise.iloc[0]:
        found = fit(TABLE[INPUTS], TABLE[OUTPUTS], noise=given)
        found = found.update(new, new[["$mass_"]], noise=new[["$mass_"]] / 18)
        assert_close(found.predict(TABLE).mean, expected.predict(X).mean)


def test_one_instant_in_any_zone_is_one_point():
    found = opgp.fit(HOURS, pd.Series(Y[:, 0], name="size"), kernel=MaternKernel())
    expected = found.predict(HOURS[20:22]).mean
    tokyo = HOURS[20:22].tz_convert("Asia/Tokyo")
    for x in tokyo, list(tokyo), pl.Series("other", tokyo):
        assert_close(found.predict(x).mean, expected)
    assert found.predict(tokyo).to_frame()["size"].index.equals(tokyo)
    with pytest.raises(TypeError, match="without a zone"):
        found.predict(HOURS.tz_localize(None))
    with pytest.raises(TypeError, match="plain numbers"):
        found.predict([1.7e9])


@pytest.mark.parametrize("convert", [lambda t: t, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.parametrize("transform", [None, "log"])
def test_long_format(convert, transform):
    long = (
        TABLE.melt(INPUTS, var_name="what")
        .astype({"what": "category"})
        .sample(frac=1, random_state=0)
    )
    long["value"] += 20
    table, picks = convert(long), np.eye(2)[(long["what"] == "size").astype(int)]
    found = fit(table[[*INPUTS, "what"]], table["value"], task="what", transform=transform)
    expected = fit(
        long[INPUTS].to_numpy(), long["value"].to_numpy(), directions=picks, transform=transform
    )
    wide = found.predict(table[INPUTS])
    assert wide.names == ("$mass_", "size")
    assert_close(wide.mean, expected.predict(long[INPUTS].to_numpy()).mean)
    assert_close(found.predict(table).mean, (wide.mean.numpy() * picks).sum(1))
    assert list(found.predict(table).to_frame().columns) == ["mean"]
    assert len(found.update(table[:2], table[:2]["value"]).data) == 62
    with pytest.raises(ValueError, match="no task 'age'"):
        found.predict(long.assign(what="age"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            TABLE.assign(dose="high"),
            "Column 'dose' of x is not numeric: it holds text such as 'high'",
        ),
        (
            TABLE.assign(size=pd.Categorical(30 * ["a"])),
            "Column 'size' of y has 1 different labels",
        ),
        (TABLE.assign(size=[1.0] * 29 + ["1,5"]), "Column 'size' of y is not numeric"),
        (pl.from_pandas(TABLE.assign(size="1.5")), "Column 'size' of y is not numeric"),
        (TABLE.assign(size=HOURS), "Column 'size' of y holds dates"),
        (TABLE.assign(size=np.inf), "Column 'size' of y is infinite in row 0"),
        (TABLE.assign(size=None), "Output 'size' of y is never observed"),
        (TABLE.assign(dose=Y[:, 1]), "Column 'dose' of x is missing or infinite in row 3"),
        (TABLE.assign(day=HOURS.insert(0, pd.NaT)[:30]), "Column 'day' of x is missing"),
        (TABLE[:0], "no rows"),
    ],
)
def test_errors_name_the_column(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(table[INPUTS], table[OUTPUTS])


def test_other_mistakes(model):
    with pytest.raises(ValueError, match="no column 'dose'"):
        model.predict(TABLE[["day", "size"]])
    with pytest.raises(ValueError, match="different indexes"):
        fit(TABLE[INPUTS], TABLE[OUTPUTS].sort_index())
    with pytest.raises(ValueError, match="task='what'"):
        fit(TABLE[INPUTS], TABLE["size"], task="what")
    with pytest.raises(TypeError, match="collect"):
        model.predict(pl.from_pandas(TABLE).lazy())
    assert model.predict(TABLE[:0]).to_frame().shape == (0, 2)


def test_rows_and_labels_are_never_guessed(model):
    rows = TABLE[:2]
    for call, message in [
        (lambda: model.predict(TABLE.iloc[3]), "one row"),
        (lambda: model.predict(rows, noise=rows["size"][::-1].abs()), "different indexes"),
        (lambda: model.update(rows, rows, noise=rows["size"][::-1].abs()), "different indexes"),
        (lambda: model.predict(rows, noise=pd.Series({"size": 1, "mass": 2})), "the outputs are"),
        (lambda: model.update(rows, rows[["day", "size"]]), "column 'day'"),
        (lambda: opgp.fit(TABLE.index, TABLE["size"].sort_values()), "different indexes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    law = model.predict(rows, directions=pd.DataFrame({"$mass_": 1.0}, index=rows.index))
    assert_close(law.mean, model.predict(rows).mean[:, 1])
    updated = model.update(rows.set_axis([7, 8]), rows.set_axis([7, 8]))
    assert updated.fill().to_frame().index[-3:].tolist() == [100, 7, 8]


@pytest.mark.parametrize("columns", [[2, 1], pd.MultiIndex.from_tuples([("u", 1), ("u", 2)])])
def test_pandas_labels_come_back_as_they_were(columns):
    y = pd.DataFrame(Y, columns=columns)
    assert fit(X, y).predict(X).to_frame().columns.equals(y.columns)


def test_long_noise_is_by_task_and_uncorrelated():
    long, noise = TABLE.melt(INPUTS, var_name="what"), pd.Series({"size": 0.5, "$mass_": 0.001})
    found = fit(long[[*INPUTS, "what"]], long["value"], task="what", noise=noise)
    assert found.data.noise[[0, -1], 0].tolist() == [0.5, 0.001]
    laws = (found.predict(TABLE[:1], **o) for o in ({"noise": noise}, {"noisy": True}, {}))
    known, learned, latent = (law.point_covariance[0] for law in laws)
    assert_close(known - learned, np.diag([0.001, 0.5]))
    assert abs((learned - latent)[0, 1]) < 1e-12


def inputs_of(x):
    """The model of x, and the numbers that it holds for it."""
    kernel = MaternKernel().requires_grad_(False)
    found = opgp.fit(x, np.arange(len(x)) % 2, kernel=kernel)
    return found, found.data.x[:, 0].numpy()


CENTURIES = np.array(["1700-01-01", "1900-01-01", "2008-01-01"], "M8[D]")
HOLDERS = {
    "array": lambda a: a,
    "list": list,
    "series": pd.Series,
    "objects": lambda a: pd.Series(list(a), dtype=object),
    "arrow": lambda a: pl.Series(a).to_pandas(use_pyarrow_extension_array=True),
    "scalars": lambda a: list(pd.Series(a)),
    "polars": pl.Series,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_times_that_span_centuries(hold):
    times = CENTURIES.astype("M8[ns]")
    found, days = inputs_of(hold(times))
    assert days.tolist() == [0, 73048, 112494]
    assert (found.schema.inputs[0].restore(days) == times).all()


@pytest.mark.parametrize("unit", ["Y", "M", "D", "6h", "s", "10ms", "us", "ns"])
def test_times_of_any_unit_meet_a_distant_origin(unit):
    found, _ = inputs_of([datetime.date(1500, 1, 1), datetime.date(2000, 1, 1)])
    start = datetime.date(1500, 1, 1).toordinal()
    days = torch.tensor([date.toordinal() - start for date in CENTURIES.tolist()]).double()
    assert found.schema.points(CENTURIES.astype(f"M8[{unit}]"))[:, 0].tolist() == days.tolist()


def test_the_cells_of_a_list_keep_their_own_units():
    times = [np.datetime64("1500-01-01"), np.datetime64("2008-01-01T12", "ns")]
    assert inputs_of(times)[1].tolist() == [0, 185543.5]
    spans = [np.timedelta64(200_000, "D"), np.timedelta64(864, "ns"), datetime.timedelta(0.5)]
    assert inputs_of(spans)[1].tolist() == pytest.approx([200_000, 1e-11, 0.5], rel=1e-15, abs=0)
    ends = pd.Series([pd.Timestamp.min, pd.Timestamp.max])
    assert inputs_of(ends)[1].tolist() == pytest.approx([0, 2**64 / 864e11], abs=2e-5)
    with pytest.raises(TypeError, match="no fixed length"):
        inputs_of(np.arange(3).astype("m8[M]"))
    with pytest.raises(TypeError, match="dates or durations"):
        opgp.fit(np.array([[0.5, time] for time in times], dtype=object), [0, 1])


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("start", [np.datetime64("2024-03-01"), np.timedelta64(0, "D")], ids=str)
def test_nanoseconds_are_kept(hold, start):
    times = start + np.arange(0, 500, 100).astype("m8[ns]")
    found, days = inputs_of(hold(times))
    assert (days * 864e11).tolist() == pytest.approx([0, 100, 200, 300, 400])
    expected = times if times.dtype.kind == "M" else days
    assert (found.schema.inputs[0].restore(days) == expected).all()


def test_nanoseconds_are_kept_in_a_zone():
    times = list(pd.date_range("2024-03-01", periods=3, freq="100ns", tz="Asia/Tokyo"))
    found, days = inputs_of(times)
    assert (days * 864e11).tolist() == pytest.approx([0, 100, 200])
    assert found.schema.inputs[0].origin == "2024-02-29T15:00:00"


@pytest.mark.parametrize("null", [pd.NaT, None, np.nan, pd.NA, np.datetime64("NaT", "s")], ids=repr)
@pytest.mark.parametrize("row", [0, 2])
def test_a_missing_time_is_named(null, row):
    for times in list(HOURS[:3]), list(HOURS[:3] - HOURS[0]):
        times[row] = null
        with pytest.raises(ValueError, match=rf"missing \(NaT\) in row {row}"):
            inputs_of(times)
    with pytest.raises(ValueError, match=rf"missing \(NaT\) in row {row}"):
        inputs_of(np.ma.array(CENTURIES, mask=np.arange(3) == row))


@pytest.mark.parametrize("index", [HOURS, pd.RangeIndex(30), pd.Index(X[:, 0] / 7)], ids=type)
def test_an_index_as_x_must_be_that_of_y(index):
    table = TABLE[OUTPUTS].set_axis(index)
    for ours, theirs in np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[::2, 1::2], np.s_[:15, 15:]:
        with pytest.raises(ValueError, match="x and y have different indexes"):
            opgp.fit(table.index[ours], table.iloc[theirs])
    with pytest.raises(ValueError, match="y and noise have different indexes"):
        opgp.fit(HOURS[1:] - HOURS[0], table.iloc[1:], noise=table.iloc[:-1].abs())


def test_an_index_of_other_labels_is_data():
    numbered, dated = pd.Series(Y[:, 0]), pd.Series(Y[:, 0], HOURS)
    for x, y in [
        (pd.Index(range(1990, 2020)), numbered),
        (pd.Index(range(1, 31), name="dose"), numbered),
        (HOURS.day_of_year, dated),
        (HOURS.tz_convert("UTC"), dated),
        (HOURS.tz_localize(None), dated),
    ]:
        assert opgp.fit(x, y, kernel=MaternKernel()).data.y.tolist() == y.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        list(HOURS.strftime("%Y-%m-%d")),
        list(HOURS.strftime("%d %b %Y")),
        list(HOURS),
        list(HOURS.date),
        [f"{value:E}" for value in X[:, 0]],
        list(X[:, 0]),
    ],
    ids=lambda cells: str(cells[0]),
)
@pytest.mark.parametrize("stray", ["Total", "Total 2024"])
def test_the_stray_cell_is_the_one_quoted(cells, stray):
    table = TABLE.assign(day=[*cells[:-1], stray])
    for x in table[INPUTS], table.set_index("day").index:
        with pytest.raises(TypeError, match=f"'day' of x.*'{stray}' in row 29"):
            fit(x, Y)


def test_a_number_among_times_is_the_one_quoted():
    with pytest.raises(TypeError, match="such as 45000 in row 29"):
        fit(TABLE[INPUTS].assign(day=[*HOURS[:-1], 45000]), Y)


@pytest.mark.parametrize(
    "columns",
    [
        HOURS[:2],
        pd.Index([True, False]),
        pd.Index([np.int8(3), np.float32(0.5)], dtype=object),
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_arrays([["u", "v"], HOURS[:2]]),
    ],
    ids=lambda columns: columns.inferred_type,
)
def test_labels_of_any_type_come_back(columns):
    y = pd.DataFrame(Y, columns=columns)
    assert fit(X, y).predict(X).to_frame().columns.tolist() == columns.tolist()
    assert fit(X, y.iloc[:, 0]).loo().to_frame().columns.tolist() == columns[:1].tolist()


@pytest.mark.parametrize("convert", [lambda t: t, pl.from_pandas], ids=["pandas", "polars"])
def test_reading_is_linear_in_the_columns(convert):
    """The work is counted in calls, and in comparisons of the names of the outputs."""
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(None)
            return str.__eq__(self, other)

    def work(count):
        table = pd.DataFrame(np.ones((3, count))).add_prefix("c")
        noise, table = table.iloc[0], convert(table)
        comparisons.clear()
        with cProfile.Profile() as profile:
            schema = Schema.of(table, table, None)
            schema = dataclasses.replace(schema, outputs=tuple(map(Name, schema.outputs)))
            assert schema.arrays(table, table, noise, None).y.shape == (3, count)
            schema.arrays(table, table[list(table.columns[1:])], table, None)
            schema.labels(table).frame(torch.ones(3, count), "mean")
        return pstats.Stats(profile).total_calls, len(comparisons)

    work(2)  # imports and caches
    for few, many in zip(work(200), work(2000), strict=True):
        assert many < 11 * few
