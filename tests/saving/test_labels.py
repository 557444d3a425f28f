"""A saved model keeps the labels of its rows and columns."""

import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import subprocess
import sys
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pytest

import opgp
from tests.catalogue import normal, points
from tests.saved import by_hand, separable

DAYS = pd.date_range("2024-10-25", periods=6, tz="Europe/Oslo", name="day")
WORKDAYS = pd.offsets.CustomBusinessDay(holidays=["2024-01-03"])
INDEXES = {
    "range": pd.RangeIndex(20, 2, -3, name=("a", 1)),
    "integers": pd.Index(np.array([5, 3, 3, 9, 0, 1], np.uint16), name=7),
    "floats": pd.Index([0.5, np.nan, 2, 3, 4, np.inf]),
    "truth values": pd.Index([True, False] * 3),
    "strings": pd.Index(["a", "süd", None, "d", "e", ""]),
    "nullable": pd.Index([1, None, 3, 4, 5, 2**60], dtype="Int64"),
    "arrow": pd.Index([dt.date(2024, 1, 1)] * 6, dtype="date32[pyarrow]"),
    "objects": pd.Index([1, "1", (2, 3), None, 2.5, dt.date(2024, 1, 1)], tupleize_cols=False),
    "days": DAYS,
    "repeated hour": pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Oslo", unit="ns"),
    "offset": pd.DatetimeIndex(["2024-01-01T00:00+05:30"] * 5 + [None]),
    "universal": DAYS.tz_convert("UTC"),
    "workdays": pd.date_range("2024-01-01", periods=6, freq=WORKDAYS),
    "months": pd.date_range("2024-01-15", periods=6, freq=pd.DateOffset(months=1), unit="s"),
    "durations": pd.timedelta_range("1h", periods=6, freq="90min"),
    "periods": pd.period_range("2024Q1", periods=6, freq="Q-MAR"),
    "categories": pd.CategoricalIndex([*"abab", None, "a"], categories=[*"bza"], ordered=True),
    "bins": pd.CategoricalIndex(pd.cut(range(6), 2)),
    "intervals": pd.interval_range(0, 6, closed="left"),
    "levels": pd.MultiIndex.from_product([DAYS[:3], ["x", None]], names=["day", 0]),
}
LABELS = [
    *(3, True, None, 0.5, 1j, b"\xff", ("a", (1, DAYS[0])), frozenset([1]), uuid.UUID(int=5)),
    *(np.int8(3), np.float32(0.1), np.float64(2), np.True_, np.str_("a"), np.timedelta64(3, "h")),
    *(np.datetime64("2024-03"), dt.date(2024, 1, 2), dt.time(3, 4), dt.timedelta(-1, 5, 7)),
    dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), pd.NaT, pd.NA, pd.Interval(0, 1.5)),
    *(DAYS[0], pd.Timestamp(1), pd.Timedelta(5), pd.Period("2024-02")),
]


def reloaded(model, folder):
    model.save(folder / "model.opgp")
    return opgp.load(folder / "model.opgp")


def with_keys(keys):
    model = by_hand(separable(2))
    model.schema = dataclasses.replace(model.schema, keys=keys)
    return model


@pytest.mark.parametrize("name", INDEXES)
def test_the_index_is_kept(name, tmp_path):
    model = by_hand(separable(2))
    model.index = INDEXES[name]
    index = reloaded(model, tmp_path).index
    pd.testing.assert_index_equal(index, model.index, exact=True)
    assert getattr(index, "freq", None) == getattr(model.index, "freq", None)


def test_labels_keep_their_types(tmp_path):
    keys = reloaded(with_keys(tuple(LABELS)), tmp_path).schema.keys
    assert list(map(repr, keys)) == list(map(repr, LABELS))


def test_a_label_of_the_users_own_type_becomes_text(tmp_path):
    with pytest.warns(UserWarning, match="Site is saved as text"):
        loaded = reloaded(with_keys((enum.Enum("Site", "north").north, 2)), tmp_path)
    assert loaded.schema.keys == ("Site.north", 2)


def test_results_of_a_loaded_fit_have_the_same_labels(tmp_path):
    y = pd.DataFrame(normal(6, 2).numpy(), DAYS, [10, 20])
    model = opgp.fit(points(6), y, kernel=separable(2))
    filled = reloaded(model, tmp_path).fill()
    pd.testing.assert_frame_equal(filled.to_frame(), model.fill().to_frame())
    assert filled.to_frame().index.equals(DAYS)


def test_pandas_is_needed_neither_to_import_nor_to_load(tmp_path):
    model = with_keys((DAYS[0], 2))
    model.index = INDEXES["levels"]
    model.save(tmp_path / "model.opgp")
    code = (
        "import sys, opgp; assert 'pandas' not in sys.modules; sys.modules['pandas'] = None; "
        "print(opgp.load(sys.argv[1]).index, 'torch._dynamo' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.opgp"])
    assert printed.split() == [b"None", b"False"]
