"""Scalar kernels for oscillations that die away."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_inputs, as_tensor
from .finite import FiniteKernel
from .parameters import Constrained, add_parameter


def waves(angles: Tensor, sizes: Tensor) -> Tensor:
    """The features of Σ_j sizes_j² cos(angles_j(s) - angles_j(t))."""
    return torch.cat([sizes * angles.cos(), sizes * angles.sin()], -1)


class Lines(FiniteKernel):
    """k(s, t) = w_0 + Σ_j w_j cos(ω_jᵀ(s - t)), with weights that are scaled to sum to 1.

    In a `Separable` kernel all outputs share the frequencies, each with amplitudes and phases of
    its own. Multiply it by a Matérn or RBF kernel for oscillations that lose their phase.

    Args:
        frequencies: where the ω_j start, (count,) or (count, p), in radians per unit of x. Their
            sizes are learned, and their signs kept. A zero stays zero.
        weights: where w_0, w_1, ... start, (count + 1,). By default they are equal.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `frequencies` has another shape or is not finite, a weight is not positive,
            or, on evaluation, x does not have p columns.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernel = kernels.Lines([torch.pi], weights=[3.0, 1.0])
        >>> x = torch.tensor([0.0, 1.0], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 3)
        0.5
    """

    name = "lines"
    frequencies = Constrained()
    weights = Constrained()

    def __init__(
        self, frequencies: ArrayLike, weights: ArrayLike | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        start = as_inputs(frequencies, "frequencies").detach().double()
        add_parameter(self, "frequencies", *start.shape)
        add_parameter(self, "weights", len(start) + 1)
        self.register_buffer("signs", start.sign())
        self.double()
        self.frequencies = start.abs().masked_fill(start == 0, 1)
        self.weights = 1.0 if weights is None else as_tensor(weights, "weights")

    def features(self, x: Tensor, origin: Tensor) -> Tensor:
        if x.shape[-1] != self.signs.shape[1]:
            raise ValueError(f"x has {x.shape[-1]} columns, the frequencies {len(self.signs.T)}.")
        omega = nn.functional.pad((self.signs * self.frequencies).to(x), (0, 0, 1, 0))
        return waves((x - origin) @ omega.T, (self.weights / self.weights.sum()).to(x).sqrt())


class Fading(Kernel):
    """k(s, t) = a(s) a(t), an amplitude to multiply another kernel by.

    log a falls by the learned `rate` along each column across the box from `low` to `high`, and is
    zero at its centre. Outside the box it stays as it is at the edge, so that extrapolation neither
    explodes nor becomes certain.

    Args:
        low: the lower corner of the box, a number or (p,).
        high: the upper corner, of the same shape.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if the shapes differ or have more than one axis, or `low` exceeds `high`.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> scalar = kernels.Fading(0.0, 10.0) * RBFKernel()
        >>> kernels.Separable(scalar, kernels.Covariance(2)).blocks([0.0, 5.0, 20.0], [1.0]).shape
        torch.Size([3, 1, 2, 2])
    """

    def __init__(self, low: ArrayLike, high: ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        first, last = (torch.atleast_1d(as_tensor(end, "low and high")) for end in (low, high))
        if first.shape != last.shape or first.ndim > 1 or not (first <= last).all():
            raise ValueError("low and high must be numbers or have shape (p,), with low ≤ high.")
        self.register_buffer("low", first)
        self.register_buffer("width", (last - first).masked_fill(first == last, 1))
        self.raw_rate = nn.Parameter(torch.zeros_like(first))

    @property
    def rate(self) -> Tensor:
        """(p,): how far log a falls across the box along each column. It starts at zero."""
        return 3 * self.raw_rate  # puts the raw value near unit scale

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        if len(self.low) not in (1, x1.shape[-1]):
            raise ValueError(f"x has {x1.shape[-1]} columns, but low and high {len(self.low)}.")
        left, right = (
            ((0.5 - ((x - self.low) / self.width).clamp(0, 1)) * self.rate).sum(-1).exp()
            for x in (x1, x2)
        )
        return left * right if diag else left[..., :, None] * right[..., None, :]
