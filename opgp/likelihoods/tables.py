"""Matching likelihoods to the columns of a table."""

from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw

from ..data.columns import cells_by_column, columns_of, is_categorical, levels_of
from ..data.schema import Schema, require_same_index
from .base import Likelihood
from .discrete import MOST_CLASSES, Bernoulli, Classes
from .outputs import by_output, kind_of


def with_labels(schema: Schema, y: Any, likelihood: Any) -> tuple[Schema, Any]:
    """The schema with the labels in y, and `likelihood` with classes for categorical columns."""
    given = likelihood.values() if isinstance(likelihood, dict) else likelihood
    given = given if isinstance(likelihood, dict | list | tuple) else [given]
    kinds = list(map(kind_of, given))
    for one in given:
        if isinstance(one, Likelihood) and one.setting:
            require_same_index(y=y, **{one.setting: one.given})
    columns = None if schema.task is not None else columns_of(y, "y")
    if schema.outputs is None and y is not None and any(issubclass(k, Bernoulli) for k in kinds):
        cells = cells_by_column(y)
        columns = {str(j): column for j, column in enumerate(cells)} if cells.ndim == 2 else None
    if columns is None:
        return schema, likelihood
    wanted, found = by_output(likelihood, "likelihood", list(columns), len(columns)), []
    for j, (name, column) in enumerate(columns.items()):
        wanted[j] = "classes" if wanted[j] is None and is_categorical(column) else wanted[j]
        kind = kind_of(wanted[j])
        is_classes = issubclass(kind, Classes)
        labelled = is_classes or (issubclass(kind, Bernoulli) and _holds_words(column))
        found.append(levels := levels_of(name, column) if labelled else None)
        if levels is not None and not 2 <= len(levels) <= (MOST_CLASSES if is_classes else 2):
            needed = f"from 2 to {MOST_CLASSES}" if is_classes else 'two, or likelihood="classes"'
            raise ValueError(
                f"Column {name!r} of y has {len(levels)} different labels, such as "
                f"{list(levels[:4])}, but it needs {needed}."
            )
    if any(found):
        schema = replace(schema, outputs=tuple(columns), levels=tuple(found))
    return schema, wanted


def _holds_words(column: Any) -> bool:
    cells = column.to_list() if isinstance(column, nw.Series) else column
    return is_categorical(column) or any(isinstance(cell, str) for cell in cells)
