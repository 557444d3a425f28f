"""A limit on the memory that tensors take while a file is loaded."""

import math
import weakref
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .registry import leaves

_SQUARING = ("eye", "diag", "linalg_svd", "linalg_qr", "pdist")
"""The operations whose result can outgrow the product of all that they are given."""


class OverBudget(ValueError):
    """An operation would have taken more memory than is left."""


class Budget(TorchDispatchMode):
    """Within it, an operation of this thread that would pass `limit` bytes raises beforehand."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self._live: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._used = 0  # It is an upper bound, which is made exact when it matters.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes longer than any load.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        kw = kw or {}
        if function.is_view:
            return function(*args, **kw)
        if self._used + _at_most(function, (args, kw)) > self.limit:
            self._used = sum(self._live.values())
            if self._used + _exactly(function, args, kw) > self.limit:
                raise OverBudget(f"it needs more than {self.limit:.3g} bytes")
        result = function(*args, **kw)
        for storage in _storages(result):
            self._used += storage.nbytes() * (storage not in self._live)
            self._live[storage] = storage.nbytes()
        return result


def _storages(value: Any) -> list[Any]:
    tensors = (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def _at_most(function: Any, arguments: Any) -> float:
    """A cheap bound on the bytes of a result, which spares most operations the exact count."""
    found = list(leaves(arguments))
    shapes = [leaf.shape for leaf in found if isinstance(leaf, Tensor)]
    if torch.Tag.pointwise in function.tags:
        return 16 * math.prod(map(max, zip_longest(*(s[::-1] for s in shapes), fillvalue=1)))
    counts: list[float] = [math.prod(max(size, 1) for size in shape) for shape in shapes]
    counts += [
        abs(leaf) + 1.0 for leaf in found if isinstance(leaf, int | float) and math.isfinite(leaf)
    ]
    name = function.overloadpacket.__name__.lstrip("_")
    if name in ("cat", "stack"):
        return 16 * sum(counts)
    return 16 * math.prod(counts) * (math.prod(counts) if name.startswith(_SQUARING) else 1)


def _exactly(function: Any, args: Any, kw: dict[str, Any]) -> int:
    """The bytes of a result, from a run on tensors without storage."""
    try:
        blank, options = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kw))
        options |= {"device": "meta"} if "device" in options else {}
        return sum(storage.nbytes() for storage in _storages(function(*blank, **options)))
    except (RuntimeError, TypeError):  # The shape depends on the values, as that of `unique` does.
        return sum(leaf.numel() * 8 for leaf in leaves((args, kw)) if isinstance(leaf, Tensor))
