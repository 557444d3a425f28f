"""Constrained parameters in one line each."""

from itertools import zip_longest
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import Interval, Positive
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor


class Constrained:
    """The attribute `name`, readable and assignable, behind GPyTorch's parameter `raw_name`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.raw = name, f"raw_{name}"

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        return getattr(module, f"{self.raw}_constraint").transform(getattr(module, self.raw))

    def __set__(self, module: Any, value: ArrayLike) -> None:
        raw, constraint = getattr(module, self.raw), getattr(module, f"{self.raw}_constraint")
        wanted: Tensor = as_tensor(value, self.name).detach().to(raw)
        sizes = zip_longest(wanted.shape[::-1], raw.shape[::-1], fillvalue=1)
        if any(given not in (1, own) for given, own in sizes):
            raise ValueError(
                f"{self.name} must have shape {tuple(raw.shape)}, not {tuple(wanted.shape)}."
            )
        low, high = constraint.lower_bound, constraint.upper_bound
        if not ((wanted > low) & (wanted <= high) & wanted.isfinite()).all():
            raise ValueError(f"{self.name} must lie in ({low:g}, {high:g}], not {wanted.tolist()}.")
        raw.data.copy_(constraint.inverse_transform(wanted).nan_to_num(posinf=40.0))


def add_parameter(
    module: gpytorch.Module,
    name: str,
    *shape: int,
    value: ArrayLike | None = None,
    constraint: Interval | None = None,
) -> None:
    """Registers `raw_name`, positive by default. Without a `value`, `fit` may start it."""
    module.register_parameter(f"raw_{name}", nn.Parameter(torch.zeros(shape)))
    module.register_constraint(f"raw_{name}", constraint or Positive())
    if value is not None:
        setattr(module, name, value)
