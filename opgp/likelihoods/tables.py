"""Matching likelihoods to the columns of a table."""

from typing import Any

import narwhals.stable.v2 as nw

from ..data.columns import columns_of, is_categorical
from ..data.schema import Schema, require_same_index
from .base import Likelihood
from .discrete import Bernoulli, Classes
from .outputs import as_likelihood, by_output


def with_labels(schema: Schema, y: Any, likelihood: Any) -> tuple[Schema, Any]:
    """The schema with the labels in y, and `likelihood` with classes for categorical columns."""
    if schema.outputs is None:
        return schema, likelihood
    wanted = by_output(likelihood, "likelihood", schema.outputs, len(schema.outputs))
    for one in wanted:
        if isinstance(one, Likelihood) and one.setting:
            require_same_index(y=y, **{one.setting: one.given})
    columns = columns_of(y, "y")
    if schema.task is not None or columns is None:
        return schema, likelihood
    labelled = []
    for j, column in enumerate(columns.values()):
        wanted[j] = "classes" if wanted[j] is None and is_categorical(column) else wanted[j]
        one = wanted[j] and as_likelihood(wanted[j])
        words = is_categorical(column) or getattr(column, "dtype", None) == nw.String
        labelled.append(isinstance(one, Classes) or (isinstance(one, Bernoulli) and words))
    schema = schema.with_levels(y, labelled)
    for name, one, levels in zip(columns, wanted, schema.levels or (), strict=False):
        many = levels and len(levels) > 2 and not isinstance(as_likelihood(one), Classes)
        if levels and (many or len(levels) < 2):
            raise ValueError(
                f"Column {name!r} of y has the labels {list(levels[:5])}, but it needs two"
                + ('; pass likelihood="classes" for more.' if many else " or more.")
            )
    return schema, wanted
