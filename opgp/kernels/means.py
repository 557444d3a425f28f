"""Mean functions."""

from collections.abc import Callable
from typing import Any

import gpytorch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, pack, require_finite, unpack, with_precision
from .._utils.modules import apply_to_points
from .algebra import OperatorKernel

MeanLike = Callable[[Tensor], Tensor] | ArrayLike | None
"""None for zero; a constant, () or (d,); or a function or module from (n, p) to (n, d) or (n,)."""


class Mean(gpytorch.means.Mean):
    """Any `MeanLike`, as a module. A function that is a module shares its parameters."""

    def __init__(self, mean: MeanLike, *, learned: bool = False) -> None:
        super().__init__()
        if isinstance(mean, str):
            raise TypeError(
                f'mean={mean!r} is no constant or function. Only fit and ExactModel take "linear".'
            )
        self.function = mean if callable(mean) else None
        constant = as_tensor(0.0 if mean is None or callable(mean) else mean, "mean")
        if constant.ndim > 1:
            raise ValueError(
                f"A constant mean is a number or has shape (d,), not {tuple(constant.shape)}; "
                "pass a function of x for one that varies."
            )
        require_finite(constant, "mean", "it must be finite")
        if learned:
            self.raw_constant = nn.Parameter(pack(constant))
        else:
            self.register_buffer("raw_constant", pack(constant))

    @property
    def constant(self) -> Tensor:
        return unpack(self.raw_constant)

    def forward(self, x: Tensor) -> Tensor:
        """(n, d), or (n, 1) if all outputs share it."""
        if self.function is None:
            return with_precision(self.constant.to(x.device), x.dtype).expand(
                len(x), 1 if self.constant.ndim == 0 else -1
            )
        values = apply_to_points(self.function, x)
        require_finite(values, "mean(x)", "the mean function must be finite")
        return values[:, None] if values.ndim == 1 else values

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        """The constant takes the saved shape, so a fitted state loads into a new model."""
        if (saved := state_dict.get(f"{prefix}raw_constant")) is not None:
            self.raw_constant.data = self.raw_constant.new_empty(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def around(self, kernel: OperatorKernel) -> OperatorKernel:
        """The covariance of a process with that kernel: more than it, if the mean is uncertain."""
        return kernel

    def at(self, x: Tensor, d: int) -> Tensor:
        values = self.forward(x)
        if values.shape[1:] not in ((1,), (d,)):
            raise ValueError(f"mean gave shape {tuple(values.shape)}; {(len(x), d)} is needed.")
        return values.expand(-1, d)


def as_mean(mean: MeanLike) -> Mean:
    return mean if isinstance(mean, Mean) else Mean(mean)
