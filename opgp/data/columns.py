"""Reading single columns."""

import datetime
import re
from numbers import Number
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from torch import Tensor

from .._utils.arrays import as_tensor

Columns = dict[str, Any]  # narwhals' Series, or arrays
_TIMES = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?")
_DAY = np.timedelta64(1, "D")


def columns_of(value: Any, name: str) -> Columns | None:
    """Those of a DataFrame, a Series, an index or a list of times. None for anything else."""
    if value is None or isinstance(value, Tensor):
        return None
    value = [value] if isinstance(value, _TIMES) else value
    if nw.dependencies.is_pandas_index(value):
        value = value.to_frame(index=False) if value.nlevels > 1 else value.to_series()
    if isinstance(value, np.ndarray | list | tuple):
        value = np.ravel(value) if getattr(value, "shape", ())[1:] == (1,) else value
        first = value[0] if getattr(value, "ndim", 1) and len(value) else None
        return {name: np.asarray(value)} if isinstance(first, _TIMES) else None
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


def _values(column: nw.Series | np.ndarray, label: str) -> tuple[np.ndarray, bool]:
    """Numbers with NaN for nulls, or NumPy's times; and whether those had a time zone."""
    zoned = False
    if isinstance(column, nw.Series):
        dtype = column.dtype
        if isinstance(dtype, nw.Datetime) and (zoned := dtype.time_zone is not None):
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if column.is_null().all() and not dtype.is_temporal():
            return np.full(len(column), np.nan), False
        if dtype in (nw.String, nw.Categorical, nw.Enum):
            present = column.drop_nulls().to_list()
            found = "categories" if dtype != nw.String else "text"
            example = next(
                (item for item in present if not _NUMBER.fullmatch(str(item))), present[0]
            )
            raise TypeError(_not_numeric(label, f"{found} such as {example!r}"))
        if (dtype.is_numeric() and dtype != nw.Decimal) or dtype == nw.Boolean:
            column = column.cast(nw.Float64)
        nulls, column = column.is_null().to_numpy(), column.to_numpy()
        column = np.where(nulls, np.array(None), column) if column.dtype == object else column
    if column.dtype != object:
        return column, zoned
    present = [item for item in column if item is not None]
    if all(isinstance(item, datetime.date) for item in present):
        zones = {getattr(item, "tzinfo", None) is not None for item in present}
        if len(zones) > 1:
            raise ValueError(f"{label} mixes times with and without a time zone.")
        if zoned := zones.pop():
            column = np.array(
                [t and t.astimezone(datetime.UTC).replace(tzinfo=None) for t in column]
            )
        return column.astype("datetime64[us]"), zoned
    if all(isinstance(item, datetime.timedelta) for item in present):
        return column.astype("timedelta64[us]"), False
    for item in present:
        if not isinstance(item, Number | np.bool_):
            raise TypeError(_not_numeric(label, repr(item)))
    return as_tensor(column, label).numpy(), False


def _not_numeric(label: str, example: str) -> str:
    return (
        f"{label} is not numeric: it holds {example}. Convert it to numbers or dates (periods "
        "by to_timestamp), drop it, or, if it says which output a row holds, name it as task=."
    )


class Input(NamedTuple):
    """A column of x. Times count days since `origin`, in UTC if they have a zone."""

    name: str
    kind: str = "numbers"
    origin: str | None = None

    @classmethod
    def of(cls, name: str, column: nw.Series | np.ndarray) -> "Input":
        values, zoned = _values(column, f"Column {name!r} of x")
        if values.dtype.kind != "M":
            return cls(name, "durations" if values.dtype.kind == "m" else "numbers")
        origin = values[~np.isnat(values)].min(initial=values[0]).astype("datetime64[s]")
        return cls(name, "times with a zone" if zoned else "times without a zone", str(origin))

    def read(self, column: nw.Series | np.ndarray) -> np.ndarray:
        label = f"Column {self.name!r} of x"
        if not len(column):
            return np.zeros(0)
        values, kind = _values(column, label)[0], Input.of(self.name, column).kind
        if (bad := ~np.isfinite(values)).any():
            raise ValueError(
                f"{label} is missing or infinite in row {bad.argmax()}, counting from 0; inputs "
                "must be finite, so drop or fill that row."
            )
        if kind != self.kind:
            raise TypeError(f"{label} holds {kind}, but the model was fitted to {self.kind}.")
        values = values if self.origin is None else values - np.datetime64(self.origin)
        return values if kind == "numbers" else values / _DAY

    def restore(self, days: np.ndarray) -> np.ndarray:
        """The inverse of `read`, for times."""
        if self.origin is None:
            return days
        return np.datetime64(self.origin) + (days * 864e8).round().astype("timedelta64[us]")

    def __str__(self) -> str:
        since = f" since {self.origin}{' UTC' * ('with a' in self.kind)}" if self.origin else ""
        return self.name if self.kind == "numbers" else f"{self.name} (days{since})"


def numbers(column_name: str, column: Any, name: str) -> np.ndarray:
    label = f"Column {column_name!r} of {name}"
    values = _values(column, label)[0]
    if values.dtype.kind in "mM":
        raise TypeError(f"{label} holds dates or durations, which only inputs may be.")
    if (bad := np.isinf(values)).any():
        raise ValueError(
            f"{label} is infinite in row {bad.argmax()}; make it null to leave it out."
        )
    return values


def tasks(column: Any, task: str) -> list[Any]:
    if (nulls := column.is_null().to_numpy()).any():
        raise ValueError(
            f"Column {task!r} of x is missing in row {nulls.argmax()}, counting from 0."
        )
    return column.to_list()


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
