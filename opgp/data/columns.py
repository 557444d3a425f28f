"""Reading single columns."""

import datetime
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple
from unicodedata import normalize

import narwhals.stable.v2 as nw
import numpy as np
from torch import Tensor

from .._utils.arrays import as_tensor

Columns = dict[str, Any]  # narwhals' Series, or arrays
_TIMES = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?")
_DAY = 86_400
_PER_SECOND = {unit: 1000**i for i, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])}
_ZONED, _UNZONED = "times with a zone", "times without a zone"
CATEGORIES = "categories"
HOW_TO_MARK = (
    "If it is an input with unordered levels, mark it as categorical, by astype('category') in "
    "pandas or cast(pl.Categorical) in polars."
)


def columns_of(value: Any, name: str) -> Columns | None:
    """Those of a DataFrame, a Series, an index or a list of times. None for anything else."""
    if value is None or isinstance(value, Tensor):
        return None
    value = [value] if isinstance(value, _TIMES) else value
    if nw.dependencies.is_pandas_index(value):
        value = value.to_frame(index=False) if value.nlevels > 1 else value.to_series()
    if isinstance(value, np.ndarray | list | tuple):
        value = np.ravel(value) if getattr(value, "shape", ())[1:] == (1,) else value
        if isinstance(value, np.ndarray) and (value.ndim != 1 or value.dtype != object):
            return {name: value} if value.ndim == 1 and value.dtype.kind in "mM" else None
        first = next((cell for cell in value if _kind(cell) or isinstance(cell, _TIMES)), None)
        # Cells keep their own units, since NumPy's common unit may not reach them all.
        return {name: np.fromiter(value, object)} if isinstance(first, _TIMES) else None
    table = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect it first.")
    if isinstance(table, nw.Series):
        if len(table) and np.ndim(table.head(1).to_list()[0]):  # a curve or a bag in each row
            return None
        return {name if table.name in (None, "") else str(table.name): table}
    if not isinstance(table, nw.DataFrame):
        return None
    columns: Columns = {str(series.name): series for series in table.iter_columns()}
    if not columns or len(columns) < len(table.columns):
        raise ValueError(f"{name} needs one or more columns, each with a name of its own.")
    return columns


class _Values(NamedTuple):
    """The contents of a column, with NaN for nulls.

    Times (since 1970, in UTC if they have a zone) and durations are `whole` seconds plus a
    `fraction` of one. Unlike a count of nanoseconds, their differences cannot overflow.
    """

    kind: str
    whole: np.ndarray
    fraction: np.ndarray | float = 0.0


def is_categorical(column: nw.Series | np.ndarray) -> bool:
    return isinstance(column, nw.Series) and column.dtype in (nw.Categorical, nw.Enum)


def _values(column: nw.Series | np.ndarray, label: str) -> _Values:
    zoned = False
    if isinstance(column, nw.Series):
        dtype, nulls = column.dtype, column.is_null().to_numpy()
        if isinstance(dtype, nw.Datetime) and (zoned := dtype.time_zone is not None):
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if nulls.all() and not dtype.is_temporal():
            return _Values("numbers", np.full(len(column), np.nan))
        if is_categorical(column):
            cells = {row: cell for row, cell in enumerate(column.to_list()) if not nulls[row]}
            raise _not_numeric(label, CATEGORIES, cells)
        if (dtype.is_numeric() and dtype != nw.Decimal) or dtype == nw.Boolean:
            column = column.cast(nw.Float64)
        array = column.to_numpy()
    else:
        array, nulls = np.ma.getdata(column), np.ma.getmaskarray(column)
    if array.dtype.kind in "biufc":
        return _Values("numbers", array)
    if array.dtype.kind in "mM":
        whole, fraction = _seconds(array, label)
        kind = "durations" if array.dtype.kind == "m" else _UNZONED
        found = _Values(kind, np.where(nulls, np.nan, whole), fraction)
    else:
        found = _from_cells(np.where(nulls, np.array(None), array), label)
    return found._replace(kind=_ZONED) if zoned else found


def _seconds(times: np.ndarray, label: str) -> tuple[np.ndarray, np.ndarray]:
    """NumPy's times or durations, of any unit, as whole seconds and fractions of one."""
    unit, code = np.datetime_data(times.dtype)[0], times.dtype.kind
    if code == "m" and unit in ("Y", "M", "generic") and not np.isnat(times).all():
        raise TypeError(f"{label} holds {times.dtype}, which has no fixed length; use days.")
    unit = unit if unit in _PER_SECOND else "s"
    whole, rest = np.divmod(times.astype(f"{code}8[{unit}]").astype(np.int64), _PER_SECOND[unit])
    return np.where(np.isnat(times), np.nan, whole), rest / _PER_SECOND[unit]


def _kind(cell: Any) -> str | None:
    """What a Python object in a column is. None for a null of any library."""
    if cell is None or type(cell).__name__ == "NAType":
        return None
    if not isinstance(cell, _TIMES | Number | np.bool_):
        return "text" if isinstance(cell, str) else "objects"
    if cell != cell:  # NaN and NaT
        return None
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return "durations"
    if isinstance(cell, _TIMES):
        return _UNZONED if getattr(cell, "tzinfo", None) is None else _ZONED
    return "numbers"


def is_null(cell: Any) -> bool:
    return _kind(cell) is None


def _numpy_time(cell: Any) -> np.datetime64 | np.timedelta64:
    """A time or a duration at its own resolution, in UTC if it has a zone."""
    if hasattr(cell, "to_numpy"):  # pandas' scalars have nanoseconds, which their bases lack
        return cell.to_numpy()
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return np.timedelta64(cell)
    if getattr(cell, "tzinfo", None) is None:
        return np.datetime64(cell)
    return np.datetime64(cell.replace(tzinfo=None)) - np.timedelta64(cell.utcoffset())


def _from_cells(cells: np.ndarray, label: str) -> _Values:
    """Reads a column of Python objects, which must all be of one kind."""
    rows: dict[str, list[int]] = {}
    for row, cell in enumerate(cells):
        if kind := _kind(cell):
            rows.setdefault(kind, []).append(row)
    for kind in "text", "objects":
        if kind in rows:
            raise _not_numeric(label, kind, {row: cells[row] for row in rows[kind]})
    kind, *others = sorted(rows, key=lambda kind: -len(rows[kind])) or ["numbers"]
    if others:
        row, zones = rows[others[-1]][0], {kind, others[-1]} == {_ZONED, _UNZONED}
        raise (ValueError if zones else TypeError)(
            f"{label} mixes {kind} and {others[-1]}, such as {cells[row]!r} in row {row}, "
            "counting from 0."
        )
    present = rows.get(kind, [])
    if kind == "numbers":
        filled = np.full(len(cells), np.nan, object)
        filled[present] = cells[present]
        return _Values(kind, as_tensor(filled, label).numpy(force=True))
    by_unit: dict[np.dtype, dict[int, Any]] = {}
    for row in present:
        time = _numpy_time(cells[row])
        by_unit.setdefault(time.dtype, {})[row] = time
    parts = np.full((2, len(cells)), np.nan)
    for times in by_unit.values():
        parts[:, list(times)] = _seconds(np.array(list(times.values())), label)
    return _Values(kind, *parts)


def _not_numeric(label: str, found: str, cells: dict[int, Any]) -> TypeError:
    """Quotes the likeliest cause among `cells`, which are keyed by their rows.

    One stray cell makes a reader keep a whole column as text. So words come before cells with
    digits, a rare pattern before a common one, and numbers last.
    """
    patterns = {
        row: re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", str(cell))) for row, cell in cells.items()
    }
    counts = Counter(patterns.values())

    def plausibility(row: int) -> tuple[bool, bool, int]:
        is_number = _NUMBER.fullmatch(str(cells[row]).strip().lower()) is not None
        return is_number, "0" in patterns[row], counts[patterns[row]]

    row = min(cells, key=plausibility)
    return TypeError(
        f"{label} is not numeric: it holds {found} such as {cells[row]!r} in row {row}, counting "
        "from 0. Drop any rows that are not data, and convert the column to numbers or dates "
        "(periods by to_timestamp). If it says which output a row holds, name it as task=."
        + f" {HOW_TO_MARK}" * (found != CATEGORIES and label.endswith("of x"))
        + ' If it holds labels, pass likelihood="classes" for it.' * label.endswith("of y")
    )


def warn_of_spellings(label: str, levels: Sequence[str], known: int = 0) -> None:
    """If a level after the `known` ones is another but for case, spaces or a full stop."""
    spellings: dict[str, str] = {}
    for code, level in enumerate(levels):
        plain = " ".join(normalize("NFKC", level).casefold().split()).rstrip(".")
        if (first := spellings.setdefault(plain, level)) != level and code >= known:
            warnings.warn(
                f"{label} has the levels {first!r} and {level!r}, which are kept apart. If they "
                "are one, spell them alike.",
                stacklevel=3,
            )
            return


class Input(NamedTuple):
    """A column of x. Times count days since `origin`, in UTC if they have a zone.

    Categories are coded by their place among `levels`. Those are in the order of their first rows,
    so neither their names nor the table's own codes reach the model.
    """

    name: str
    kind: str = "numbers"
    origin: str | None = None
    levels: tuple[str, ...] | None = None

    @classmethod
    def of(cls, name: str, column: nw.Series | np.ndarray) -> "Input":
        """The origin of times is the earliest of them, rounded down to a second."""
        if is_categorical(column):
            return cls(name, CATEGORIES, levels=()).including(column)
        kind, whole, _ = _finite_values(column, name)
        timed = kind in (_ZONED, _UNZONED)
        return cls(name, kind, str(np.datetime64(int(whole.min()), "s")) if timed else None)

    def including(self, column: nw.Series | np.ndarray) -> "Input":
        """With any levels of `column` that are new, after the known ones."""
        if self.levels is None:
            return self
        return self._replace(levels=self._coded(column)[0])

    def _coded(self, column: nw.Series | np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
        """The known levels and then the new ones, and each row's place among them."""
        known = self.levels or ()
        labels = [normalize("NFC", label) for label in labels_of(column, self.name)]
        codes = {level: i for i, level in enumerate(dict.fromkeys([*known, *labels]))}
        if len(codes) > len(known):
            warn_of_spellings(f"Column {self.name!r} of x", list(codes), len(known))
        return tuple(codes), np.array([codes[label] for label in labels], float)

    @property
    def _start(self) -> int:
        """The origin, in seconds since 1970."""
        return 0 if self.origin is None else int(np.datetime64(self.origin, "s").astype(np.int64))

    def read(self, column: nw.Series | np.ndarray) -> np.ndarray:
        """The column as numbers (n,). It must be finite, and of the kind that was fitted.

        Levels may come in a column of any type, and each new one gets a code of its own.
        """
        if not len(column):
            return np.zeros(0)
        if self.levels is not None:
            return self._coded(column)[1]
        kind, whole, fraction = _finite_values(column, self.name)
        if kind != self.kind:
            raise TypeError(
                f"Column {self.name!r} of x holds {kind}, but the model was fitted to {self.kind}."
            )
        return whole if kind == "numbers" else (whole - self._start + fraction) / _DAY

    def restore(self, days: np.ndarray) -> np.ndarray:
        """The inverse of `read` for times, in the finest unit that `days` resolve."""
        if self.origin is None:
            return days
        seconds = days.astype(float) * _DAY
        span = np.abs(seconds).max(initial=0)
        # The offsets must be exact in a double, and the times must fit in 64 bits.
        finest = min(2**50 / max(span, 1), 2**63 / (abs(self._start) + span + 1))
        unit = next((unit for unit in ("ns", "us", "ms") if _PER_SECOND[unit] <= finest), "s")
        offsets = (seconds * _PER_SECOND[unit]).round().astype(f"m8[{unit}]")
        return np.datetime64(self._start, "s") + offsets

    def __str__(self) -> str:
        if self.levels is not None:
            return f"{self.name} ({len(self.levels)} level{'s' * (len(self.levels) != 1)})"
        since = f" since {self.origin}{' UTC' * ('with a' in self.kind)}" if self.origin else ""
        return self.name if self.kind == "numbers" else f"{self.name} (days{since})"


def _finite_values(column: nw.Series | np.ndarray, name: str) -> _Values:
    label = f"Column {name!r} of x"
    values = _values(column, label)
    if (bad := ~np.isfinite(values.whole)).any():
        untimed = values.kind == "numbers" and not any(isinstance(c, _TIMES) for c in column)
        raise ValueError(
            f"{label} is missing {'or infinite' if untimed else '(NaT)'} in row {bad.argmax()}, "
            "counting from 0; inputs must be finite, so drop or fill that row."
        )
    return values


def numbers(column_name: str, column: Any, name: str) -> np.ndarray:
    label = f"Column {column_name!r} of {name}"
    kind, values, _ = _values(column, label)
    if kind != "numbers":
        raise TypeError(f"{label} holds dates or durations, which only inputs may be.")
    if (bad := np.isinf(values)).any():
        raise ValueError(
            f"{label} is infinite in row {bad.argmax()}; make it null to leave it out."
        )
    return values


def _labels(column: Any) -> list[str | None]:
    cells = column.to_list() if isinstance(column, nw.Series) else column
    return [None if is_null(cell) else normalize("NFC", label_of(cell)) for cell in cells]


def levels_of(column_name: str, column: Any) -> tuple[str, ...]:
    """The labels in a column of y, sorted; by size, if they are all numbers.

    A type that declares just two gives both, even if one never occurs.
    """
    found = {label for label in _labels(column) if label is not None}
    if len(found) == 1 and is_categorical(column):
        declared = {*found, *map(label_of, column.cat.get_categories().to_list())}
        found = declared if len(declared) == 2 else found
    levels = tuple(sorted(found, key=float if all(map(_NUMBER.fullmatch, found)) else str))
    warn_of_spellings(f"Column {column_name!r} of y", levels)
    return levels


def cells_by_column(table: Any) -> np.ndarray:
    """An array or nested lists, as columns of Python objects."""
    cells = np.array(table.tolist() if isinstance(table, Tensor) else table, object, ndmin=1)
    return cells.T if cells.ndim > 1 else cells[None]


def codes(column_name: str, column: Any, levels: tuple[str, ...]) -> np.ndarray:
    """The place of each label of a column of y among `levels`, with NaN for nulls."""
    places: dict[str | None, float] = {None: np.nan, **{v: i for i, v in enumerate(levels)}}
    for row, label in enumerate(labels := _labels(column)):
        if label not in places:
            raise ValueError(
                f"Column {column_name!r} of y has {label!r} in row {row}, counting from 0, but the "
                f"model knows only {list(levels)}."
            )
    return np.array([places[label] for label in labels], float)


def cells_of(column: Any, name: str) -> list[Any]:
    """The tasks or the levels in a column of x, of which none may be missing."""
    found = column.to_list() if isinstance(column, nw.Series) else list(column)
    if any(nulls := list(map(is_null, found))):
        raise ValueError(
            f"Column {name!r} of x is missing in row {nulls.index(True)}, counting from 0; drop "
            "or fill that row."
        )
    return found


def label_of(value: Any) -> str:
    """3 and 3.0 are one task, or one level."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def labels_of(column: Any, name: str) -> list[str]:
    return list(map(label_of, cells_of(column, name)))


def is_numeric_array(value: Any) -> bool:
    """Whether it is None, a tensor or NumPy's numbers, which have no labels to read."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return value is None or isinstance(value, Tensor)


def index_of(value: Any) -> Any:
    """pandas' labels of the rows, or None. An index labels itself."""
    if nw.dependencies.is_pandas_index(value):
        return value
    is_table = nw.dependencies.is_pandas_dataframe(value) or nw.dependencies.is_pandas_series(value)
    return value.index if is_table else None


def backend_of(value: Any) -> str | None:
    if nw.dependencies.is_pandas_index(value):
        return "pandas"
    table = nw.from_native(value, pass_through=True, allow_series=True)
    return (
        table.implementation.name.lower() if isinstance(table, nw.DataFrame | nw.Series) else None
    )
