"""An amplitude that varies with the input, for peaks and jumps."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, require_finite
from .finite import FiniteKernel


class Bump(FiniteKernel):
    """k(s, t) = a(s) a(t), for a(s) = exp(-½ Σ ((s - centre) / width)²).

    Times a kernel of short lengthscale, it is a term that acts near one place, such as a narrow
    peak or a jump. The centre and the width are learned. On a series, its product with a Matérn
    kernel has a state space.

    Args:
        centre: where it starts, a number or (p,).
        width: where that starts, a positive number or (p,).
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if the two are not finite real numbers for the same columns, or a width is not
            positive.

    Examples:
        >>> from opgp import kernels
        >>> kernel = kernels.as_operator_kernel(kernels.Bump(6.0, 0.5))
        >>> kernel.blocks([6.0, 6.5], [6.0]).flatten().detach().numpy().round(2).tolist()
        [1.0, 0.61]
    """

    name = "bump"
    origin: Tensor
    unit: Tensor

    def __init__(self, centre: ArrayLike, width: ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        origin = torch.atleast_1d(as_tensor(centre, "centre").detach())
        unit = as_tensor(width, "width").detach()
        if origin.ndim > 1 or origin.is_complex() or unit.shape not in ((), (1,), origin.shape):
            raise ValueError("centre and width must be real, with one number for each column.")
        require_finite(origin, "centre", "it must be finite")
        if unit.is_complex() or not ((unit > 0) & unit.isfinite()).all():
            raise ValueError(f"width must be positive and finite, not {unit.tolist()}.")
        self.register_buffer("origin", origin)
        self.register_buffer("unit", unit.expand(origin.shape).clone())
        # Both are relative to the start, so that a step means the same in any units.
        self.raw_shift = nn.Parameter(torch.zeros_like(origin))
        self.raw_stretch = nn.Parameter(torch.zeros_like(origin))

    @property
    def centre(self) -> Tensor:
        """The place of the largest amplitude, (p,)."""
        return self.origin + self.unit * self.raw_shift

    @property
    def width(self) -> Tensor:
        """The distance in each column at which the amplitude has fallen to 0.61, (p,)."""
        return self.unit * self.raw_stretch.exp()

    def features(self, x: Tensor, origin: Tensor) -> Tensor:
        if x.shape[-1] != len(self.origin):
            raise ValueError(f"x has {x.shape[-1]} columns, but the Bump {len(self.origin)}.")
        squares = ((x - self.centre.to(x)) / self.width.to(x)).square().sum(-1, keepdim=True)
        return (squares / -2).clamp_min(-40).exp()
