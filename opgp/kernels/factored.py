"""V(s)* V(t)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._utils.modules import apply_to_points
from ..linalg.terms import FactoredTerm, Terms
from .algebra import OperatorKernel


class Factored(OperatorKernel):
    """K(s, t) = V(s)* V(t), a kernel of rank r. Inference is linear in the number of points.

    Args:
        v: maps points (n, p) to (n, r, d), real or complex. If it is an `nn.Module`, its weights
            train with the kernel.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: on evaluation, if `v` does not return three axes.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernel = kernels.Factored(lambda x: torch.stack([x, x**2], -1))
        >>> kernel.blocks([2.0], [3.0])[0, 0].tolist()
        [[6.0, 18.0], [12.0, 36.0]]
    """

    def __init__(self, v: Callable[[Tensor], Tensor], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.v = v

    def _features(self, x: Tensor) -> Tensor:
        values = apply_to_points(self.v, x)
        if values.ndim != x.ndim + 1:
            shape = ("n", *values.shape[x.ndim - 1 :])
            raise ValueError(f"v must map (n, p) to (n, r, d), but returned {shape}.")
        return values.mH

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        left = self._features(x1)
        return (FactoredTerm(left, left if x2 is x1 else self._features(x2)),)
