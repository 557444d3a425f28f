"""Reading labels that put the rows of the data into groups."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from narwhals.dependencies import is_into_dataframe
from torch import Tensor

from .columns import is_null
from .schema import require_same_index


def as_groups(by: Any, count: int, index: Any) -> Tensor:
    """The number of each row's group, (count,), for data whose pandas index is `index`."""
    unfit = is_into_dataframe(by) or isinstance(by, Mapping | Set) or not isinstance(by, Iterable)
    if unfit or getattr(by, "ndim", 1) != 1:
        shape = f" of shape {tuple(by.shape)}" if hasattr(by, "shape") else ""
        raise TypeError(
            'by must be "point", "entry", or a list, array or Series with a label for each row, '
            f"not {type(by).__name__}{shape}. To group by several columns, pass list(zip(a, b))."
        )
    read = getattr(by, "tolist", None) or getattr(by, "to_pylist", None)
    labels = read() if read else [v.tolist() if isinstance(v, Tensor) else v for v in by]
    if len(labels) != count:
        raise ValueError(f"by has {len(labels)} labels, but the data have {count} rows.")
    if hasattr(by, "iloc"):  # an index that serves as labels need not be that of the data
        require_same_index(x=index, by=by)
    numbers: dict[Any, int] = {}
    groups = []
    for row, label in enumerate(labels):
        if any(map(is_null, label if isinstance(label, tuple) else [label])):
            raise ValueError(f"by is missing in row {row}, counting from 0; label every row.")
        try:
            groups.append(numbers.setdefault(label, len(numbers)))
        except TypeError:
            raise TypeError(f"by holds {label!r} in row {row}, which is not hashable.") from None
    return torch.tensor(groups, device="cpu")
