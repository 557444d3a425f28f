"""DataFrames as numbers: which columns a model was fitted to, and reading them again."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from .arrays import as_tensor

Columns = dict[str, Any]  # narwhals' Series, or arrays
_DAY = np.timedelta64(1, "D")


def _columns(value: Any, name: str) -> Columns | None:
    """Those of a DataFrame, a Series, an index or a list of times. None for anything else."""
    if value is None or isinstance(value, Tensor):
        return None
    if nw.dependencies.is_pandas_index(value):
        value = value.to_frame(index=False) if value.nlevels > 1 else value.to_series()
    if isinstance(value, np.ndarray | list | tuple):
        value = np.ravel(value) if getattr(value, "shape", ())[1:] == (1,) else value
        first = value[0] if getattr(value, "ndim", 1) and len(value) else None
        times = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64
        return {name: np.asarray(value)} if isinstance(first, times) else None
    table = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect it first.")
    if isinstance(table, nw.Series):
        if len(table) and np.ndim(table.item(0)):  # a curve or a bag in each row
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
            raise TypeError(_not_numeric(label, column.drop_nulls().item(0)))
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
            raise TypeError(_not_numeric(label, item))
    return as_tensor(column, label).numpy(), False


def _not_numeric(label: str, example: Any) -> str:
    return (
        f"{label} is not numeric: it holds {example!r}. Convert it to numbers or dates, drop it, "
        "or, if it says which output a row holds, name it as task=."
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


def _select(columns: Columns, names: Sequence[str], value: Any, name: str) -> list[Any]:
    """A lone Series serves for a lone name, whatever it is called."""
    if len(names) == 1 == len(columns) and not nw.dependencies.is_into_dataframe(value):
        return list(columns.values())
    if missing := [wanted for wanted in names if wanted not in columns]:
        raise ValueError(f"{name} has no column {missing[0]!r}; it has {list(columns)}.")
    return [columns[wanted] for wanted in names]


def _require_same_index(**tables: Any) -> None:
    frames = {k: nw.from_native(v, pass_through=True, allow_series=True) for k, v in tables.items()}
    found = {
        k: index
        for k, v in frames.items()
        if isinstance(v, nw.DataFrame | nw.Series) and (index := nw.maybe_get_index(v)) is not None
    }
    for (first, one), (second, other) in pairwise(found.items()):
        if len(one) == len(other) and not one.equals(other):
            raise ValueError(
                f"{first} and {second} have different indexes, so it is unclear which rows belong "
                "together. Align them, or call reset_index(drop=True) on both to pair by position."
            )


class Arrays(NamedTuple):
    x: Any
    y: Any
    noise: Any
    directions: Any


@dataclass(frozen=True)
class Schema:
    """The columns that a model was fitted to. What came as a plain array has None.

    Attributes:
        outputs: the columns of y; or in long format the tasks, in sorted order.
        task: in long format, the column of x that says which output a row holds.
        backend: the library that the tables came from.
    """

    inputs: tuple[Input, ...] | None = None
    outputs: tuple[str, ...] | None = None
    task: str | None = None
    backend: str | None = None

    @classmethod
    def of(cls, x: Any, y: Any, task: str | None) -> "Schema":
        inputs, outputs = _columns(x, "x"), _columns(y, "y")
        series = [
            c
            for part in (inputs, outputs)
            for c in (part or {}).values()
            if isinstance(c, nw.Series)
        ]
        backend = series[0].implementation.name.lower() if series else None
        names = None if outputs is None else tuple(outputs)
        if task is not None:
            if inputs is None or (task := str(task)) not in inputs or len(inputs) < 2:
                raise ValueError(
                    f"With task={task!r}, x must be a DataFrame of that column and the inputs."
                )
            column = inputs.pop(task)
            names = tuple(dict.fromkeys(map(_label, _sorted(_tasks(column, task)))))
        found = (
            None
            if inputs is None
            else tuple(Input.of(*pair) for pair in inputs.items() if len(pair[1]))
        )
        return cls(found, names, task, backend)

    def points(self, x: Any) -> Any:
        """x as an array, with a table's columns in the order of the fit."""
        if (columns := _columns(x, "x")) is None:
            timed = [part.name for part in self.inputs or () if part.kind != "numbers"]
            if timed and not isinstance(x, Tensor) and len(x):
                raise TypeError(f"x holds plain numbers, but {timed[0]!r} held times; pass those.")
            return x.to_list() if nw.dependencies.is_into_series(x) else x
        inputs = self.inputs or tuple(map(Input, columns))
        chosen = _select(columns, [part.name for part in inputs], x, "x")
        return np.column_stack([part.read(c) for part, c in zip(inputs, chosen, strict=True)])

    def directions(self, x: Any, directions: Any) -> Any:
        """In long format, those that pick each row's task, if x names it."""
        columns = None if self.task is None else _columns(x, "x")
        if columns is None or self.task is None or self.task not in columns:
            return directions
        if directions is not None:
            raise ValueError(f"Pass either the column {self.task!r} or directions, not both.")
        places = {name: i for i, name in enumerate(self.outputs or ())}
        labels = list(map(_label, _tasks(columns[self.task], self.task)))
        if unknown := next((label for label in labels if label not in places), None):
            raise ValueError(f"The model knows no task {unknown!r}; it knows {list(places)}.")
        return np.eye(len(places))[[places[label] for label in labels]]

    def values(self, table: Any, name: str, *, partial: bool = False) -> Any:
        """y or its noise as an array. If `partial`, outputs that a table leaves out are gaps."""
        if (columns := _columns(table, name)) is None:
            return table
        is_frame = nw.dependencies.is_into_dataframe(table)
        if self.task is None and self.outputs is not None:
            if not is_frame and name == "noise" and len(self.outputs) > 1:
                index = nw.maybe_get_index(nw.from_native(table, series_only=True))
                if index is not None and sorted(map(str, index)) == sorted(self.outputs):
                    by_name = dict(
                        zip(map(str, index), as_tensor(table.to_list(), name), strict=True)
                    )
                    return torch.stack([by_name[output] for output in self.outputs])[None]
                return _numbers(*columns.popitem(), name)[:, None]
            if partial and set(columns) < set(self.outputs):
                gaps = np.full(len(table), np.nan)
                columns, is_frame = dict.fromkeys(self.outputs, gaps) | columns, True
            columns = dict(
                zip(self.outputs, _select(columns, self.outputs, table, name), strict=True)
            )
        found = np.column_stack([_numbers(*pair, name) for pair in columns.items()])
        return found if is_frame and (self.task is None or len(columns) > 1) else found[:, 0]

    def arrays(self, x: Any, y: Any, noise: Any, directions: Any) -> Arrays:
        """The data arguments of `fit` and `update`."""
        by_row = (
            noise
            if np.shape(noise)[:1] != (len(self.outputs or ()),) or np.ndim(noise) > 1
            else None
        )
        _require_same_index(x=x, y=y, noise=by_row)
        values = self.values(y, "y", partial=True), self.values(noise, "noise", partial=True)
        return Arrays(self.points(x), *values, self.directions(x, directions))

    def labels(self, x: Any, *, named: bool = True) -> "Labels":
        """Of results with a row for each of x, whose columns are the outputs if `named`."""
        table = (
            None
            if isinstance(x, Tensor)
            else nw.from_native(x, pass_through=True, allow_series=True)
        )
        index, backend = x if nw.dependencies.is_pandas_index(x) else None, self.backend
        if isinstance(table, nw.DataFrame | nw.Series):
            index, backend = nw.maybe_get_index(table), table.implementation.name.lower()
        return Labels(self.outputs if named else None, index, backend)


def _numbers(column_name: str, column: Any, name: str) -> np.ndarray:
    label = f"Column {column_name!r} of {name}"
    values = _values(column, label)[0]
    if values.dtype.kind in "mM":
        raise TypeError(f"{label} holds dates or durations, which only inputs may be.")
    if (bad := np.isinf(values)).any():
        raise ValueError(
            f"{label} is infinite in row {bad.argmax()}; make it null to leave it out."
        )
    return values


def _tasks(column: Any, task: str) -> list[Any]:
    if (nulls := column.is_null().to_numpy()).any():
        raise ValueError(
            f"Column {task!r} of x is missing in row {nulls.argmax()}, counting from 0."
        )
    return column.to_list()


def _sorted(labels: list[Any]) -> list[Any]:
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def _label(value: Any) -> str:
    """3 and 3.0 are one task."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class Labels(NamedTuple):
    """What makes a result a DataFrame."""

    names: tuple[str, ...] | None = None
    rows: Any = None  # a pandas index
    backend: str | None = None

    def frame(self, values: Tensor, statistic: str) -> Any:
        table = values.numpy(force=True).reshape(len(values), values.shape[1:].numel())
        plain = [statistic] if values.ndim == 1 else map(str, range(table.shape[1]))
        columns = dict(zip(self.names or plain, table.T, strict=True))
        native = nw.from_dict(columns, backend=self.backend or "pandas").to_native()  # type: ignore[arg-type]
        return native if self.rows is None else native.set_axis(self.rows)
