"""Which columns a model was fitted to, and matching other tables to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import (
    is_into_dataframe,
    is_into_series,
    is_pandas_dataframe,
    is_pandas_index,
    is_pandas_series,
)
from torch import Tensor

from .columns import (
    Columns,
    Input,
    backend_of,
    cells_by_column,
    cells_of,
    codes,
    columns_of,
    index_of,
    is_numeric_array,
    label_of,
    labels_of,
    numbers,
)


def _select(columns: Columns, names: Sequence[str], value: Any, name: str) -> list[Any]:
    """A lone Series serves for a lone name, whatever it is called."""
    if len(names) == 1 == len(columns) and not is_into_dataframe(value):
        return list(columns.values())
    if missing := [wanted for wanted in names if wanted not in columns]:
        raise ValueError(f"{name} has no column {missing[0]!r}; it has {list(columns)}.")
    return [columns[wanted] for wanted in names]


def _names_rows(index: Any, rows: Any) -> bool:
    """Whether an index that is passed as data holds labels of the same sort as a table's `rows`.

    Dates do not name numbered rows. Nor do integers, if they have a name that the row numbers
    lack, or if the table is numbered from 0 and has none of them.
    """
    sorts = {(one.inferred_type, getattr(one, "tz", None) is None) for one in (index, rows)}
    if len(sorts) > 1:
        return False
    if rows.inferred_type != "integer" or rows.name is not None:
        return True
    from_zero = np.array_equal(rows, np.arange(len(rows)))
    return index.name is None and (not from_zero or index.isin(rows).any())


def require_same_index(**tables: Any) -> None:
    """Raises ValueError if pandas objects of one length label their rows differently."""
    found = {
        name: index for name, table in tables.items() if (index := index_of(table)) is not None
    }
    for (first, one), (second, other) in combinations(found.items(), 2):
        if len(one) != len(other) or one.equals(other):
            continue
        if is_pandas_index(tables[first]) and not _names_rows(one, other):
            continue
        if is_pandas_index(tables[second]) and not _names_rows(other, one):
            continue
        if not one.astype(object).equals(other.astype(object)):  # as instants, whatever the zone
            raise ValueError(
                f"{first} and {second} have different indexes, so it is unclear which rows belong "
                "together. Align them. To pair them by position, call reset_index(drop=True) on "
                "each table, and pass an index as a list."
            )


def _keys(y: Any) -> tuple[Any, ...] | None:
    """pandas' own labels of the columns of y."""
    if is_pandas_dataframe(y):
        return tuple(y.columns.tolist())
    return (y.name,) if is_pandas_series(y) and y.name not in (None, "") else None


Levels = tuple[tuple[str, ...] | None, ...]
"""For each output, the labels that its values are numbered by, or None if they are numbers."""


def _table(table: Any, name: str, names: Sequence[str] | None, levels: Levels | None = None) -> Any:
    """As an array, with the columns `names`. Those that it leaves out are gaps."""
    if (columns := columns_of(table, name)) is None:
        if not (levels and any(levels)):
            return table
        cells = cells_by_column(table)
        if not names or cells.shape[:-1] != (len(names),):
            raise ValueError(f"{name} must have the columns {list(names or ())}.")
        columns = dict(zip(names, cells, strict=True))
    wide = is_into_dataframe(table) or len(columns) > 1
    if names is not None and (wide or len(names) > 1):
        known, gaps = set(names), np.full(len(table), np.nan)
        if known - set(columns) and (extra := [c for c in columns if c not in known]):
            raise ValueError(f"{name} has the column {extra[0]!r}, and not all of {list(names)}.")
        columns, wide = {c: columns.get(c, gaps) for c in names}, True
    pairs = zip(columns.items(), levels or len(columns) * [None], strict=True)
    found = np.column_stack(
        [codes(*pair, known) if known else numbers(*pair, name) for pair, known in pairs]
    )
    return found if wide and (names is not None or len(columns) > 1) else found[:, 0]


class Labels(NamedTuple):
    """What makes a result a DataFrame.

    Attributes:
        names: of the outputs, as strings.
        keys: the same as pandas labels them.
        rows: pandas' index.
        backend: the library that the tables came from.
        levels: of the outputs that hold labels.
        shown: the names of the columns of a result, if a label has one for each class.
    """

    names: tuple[str, ...] | None = None
    keys: tuple[Any, ...] | None = None
    rows: Any = None
    backend: str | None = None
    levels: Levels | None = None
    shown: tuple[str, ...] | None = None

    def values(self, y: Any) -> Any:
        """y as an array, with a table's columns in the order of `names`."""
        require_same_index(x=self.rows, y=y)
        return _table(y, "y", self.names, self.levels)

    def frame(self, values: Tensor, statistic: str) -> Any:
        table = values.numpy(force=True).reshape(len(values), values.shape[1:].numel())
        plain = [statistic] if values.ndim == 1 else map(str, range(table.shape[1]))
        columns = dict(zip(self.shown or self.names or plain, table.T, strict=True))
        frame = nw.from_dict(columns, backend=self.backend or "pandas")  # type: ignore[arg-type]
        native = frame.to_native()
        if self.names and self.keys and not self.shown and is_pandas_dataframe(native):
            native.columns = nw.get_native_namespace(frame).Index(list(self.keys))
        return native if self.rows is None else native.set_axis(self.rows)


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
        keys: the same as pandas labels them, which need not be by strings.
        task: in long format, the column of x that says which output a row holds.
        backend: the library that the tables came from.
        levels: of the outputs that hold labels.
    """

    inputs: tuple[Input, ...] | None = None
    outputs: tuple[str, ...] | None = None
    keys: tuple[Any, ...] | None = None
    task: str | None = None
    backend: str | None = None
    levels: Levels | None = None

    @classmethod
    def of(cls, x: Any, y: Any, task: str | None) -> "Schema":
        inputs, outputs = columns_of(x, "x"), columns_of(y, "y")
        names, keys = (None, None) if outputs is None else (tuple(outputs), _keys(y))
        if task is not None:
            if inputs is None or (task := str(task)) not in inputs or len(inputs) < 2:
                raise ValueError(
                    f"With task={task!r}, x must be a DataFrame of that column and the inputs."
                )
            found = sorted(
                set(cells_of(inputs.pop(task), task)), key=lambda v: (isinstance(v, str), v)
            )
            by_name = {label_of(value): value for value in found}
            names, keys = tuple(by_name), tuple(by_name.values())
        columns = tuple(Input.of(*pair) for pair in (inputs or {}).items() if len(pair[1]))
        return cls(columns or None, names, keys or None, task, backend_of(x) or backend_of(y))

    @property
    def categorical(self) -> list[str | None]:
        """For each input, its name if it holds levels, and else None."""
        return [None if part.levels is None else part.name for part in self.inputs or ()]

    def including(self, x: Any) -> "Schema":
        """With any new levels of x, under the codes that `points` gives them."""
        if not (self.inputs and any(self.categorical) and (columns := columns_of(x, "x"))):
            return self
        chosen = _select(columns, [part.name for part in self.inputs], x, "x")
        return replace(self, inputs=tuple(map(Input.including, self.inputs, chosen)))

    def points(self, x: Any) -> Any:
        """x as an array, with a table's columns in the order of the fit."""
        names, index = [part.name for part in self.inputs or ()], index_of(x)
        if (
            names
            and is_into_series(x)
            and index is not None
            and index.dtype.kind == "O"
            and set(names) <= set(index)
        ):
            raise ValueError(
                "x is one row as a Series; pass it as a DataFrame, as in df.iloc[[i]]."
            )
        if (columns := columns_of(x, "x")) is None:
            coded = [part for part in self.inputs or () if part.kind != "numbers"]
            if coded and not isinstance(x, Tensor) and np.size(x):
                held = "times; pass those" if coded[0].levels is None else "levels; pass a table"
                raise TypeError(
                    f"x holds plain numbers or text, but {coded[0].name!r} held {held}."
                )
            return x.to_list() if is_into_series(x) else x
        inputs = self.inputs or tuple(map(Input, columns))
        chosen = _select(columns, [part.name for part in inputs], x, "x")
        return np.column_stack([part.read(c) for part, c in zip(inputs, chosen, strict=True)])

    def _picks(self, x: Any) -> np.ndarray | None:
        """In long format, the directions that pick each row's task, if x names it."""
        columns = None if self.task is None else columns_of(x, "x")
        if columns is None or self.task is None or self.task not in columns:
            return None
        places = {name: i for i, name in enumerate(self.outputs or ())}
        labels = labels_of(columns[self.task], self.task)
        if unknown := [label for label in labels if label not in places]:
            raise ValueError(f"The model knows no task {unknown[0]!r}; it knows {list(places)}.")
        picks = np.zeros((len(labels), len(places)))
        picks[range(len(labels)), [places[label] for label in labels]] = 1
        return picks

    def _by_output(self, noise: Any, rows: Any, count: int) -> np.ndarray | None:
        """The variance of each output, if `noise` is a Series that is indexed by them."""
        if self.outputs is None or not is_into_series(noise) or (index := index_of(noise)) is None:
            return None
        labels, numbered = list(map(label_of, index)), index.dtype.kind in "iuf"
        by_row = len(index) == count and (numbered if rows is None else index.equals(rows))
        if sorted(labels) != sorted(self.outputs):
            if not (numbered or by_row) and set(labels) & set(self.outputs):
                raise ValueError(
                    f"noise is indexed by {labels}, but the outputs are {list(self.outputs)}."
                )
            return None
        if by_row and count > 1:
            raise ValueError(
                "The index of noise fits both the rows and the outputs; pass a DataFrame."
            )
        places = {label: i for i, label in enumerate(labels)}
        return _table(noise, "noise", None)[[places[name] for name in self.outputs]]

    def arrays(self, x: Any, y: Any, noise: Any, directions: Any) -> Arrays:
        """The data arguments of `fit`, `update` and `predict`."""
        if self.inputs is self.levels is None and all(
            map(is_numeric_array, (x, y, noise, directions))
        ):
            return Arrays(x, y, noise, directions)
        points, picks = self.points(x), self._picks(x)
        if picks is not None and directions is not None:
            raise ValueError(f"Pass either the column {self.task!r} or directions, not both.")
        rows = index_of(x if index_of(y) is None else y)
        each = self._by_output(noise, rows, len(points)) if is_into_series(noise) else None
        require_same_index(x=x, y=y, noise=noise if each is None else None, directions=directions)
        names = (
            self.outputs if picks is None and (self.task is None or directions is None) else None
        )
        values = None if y is None else _table(y, "y", names, self.levels)
        if is_into_dataframe(directions) and self.outputs and (y is None or self.task):
            directions, names = (
                np.nan_to_num(_table(directions, "directions", self.outputs)),
                None,
            )
        if each is not None:
            noise = each[None] if picks is None else picks @ each
        elif is_into_series(noise):
            noise = _table(noise, "noise", None)[:, None]
        else:
            noise = _table(noise, "noise", names)
        return Arrays(points, values, noise, directions if picks is None else picks)

    def setting(self, x: Any, name: str, value: Any) -> Any:
        """An argument such as `exposure`, as an array. A DataFrame has a column for each output."""
        require_same_index(x=x, **{name: value})
        return _table(value, name, self.outputs if is_into_dataframe(value) else None)

    def labels(self, x: Any, *, named: bool = True) -> Labels:
        """Of results with a row for each of x, whose columns are the outputs if `named`."""
        rows, backend = (None, None) if is_numeric_array(x) else (index_of(x), backend_of(x))
        names, levels = (self.outputs, self.levels) if named else (None, None)
        return Labels(names, self.keys, rows, backend or self.backend, levels)
