"""Operators on L² as couplings.

A coupling is the covariance of the coordinates of a random function whose covariance operator is
the one named. At nodes with weights w, that is g(t_i, t_j) for an integral operator, and
h(t_i)/w_i on the diagonal for a multiplication. Results then converge as the grid is refined.
"""

from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, with_precision
from .._utils.devices import follow
from .._utils.modules import apply_to_points, snapshot
from ..linalg.matrices import identity, sandwich
from .algebra import Modulated, OperatorKernel, Scaled, Sum, Warped, require_scalar
from .couplings import Isotropic
from .covariance import Coupling
from .scalar import scalar_gram
from .separable import Separable
from .spaces import FunctionSpace, Grid
from .start import start_scalar
from .stock import Stock


class FunctionCoupling(Coupling):
    def __init__(self, space: FunctionSpace) -> None:
        if not isinstance(space, FunctionSpace):
            raise TypeError(f"space must be a kernels.Grid or Basis, not {type(space).__name__}.")
        super().__init__(space.d)
        self.space = space
        self.extra: Tensor | None = None  # positions whose values go ahead of the coordinates

    def at_nodes(self) -> Tensor:
        """The covariance of the values at the Q quadrature nodes.

        Returns:
            A tensor (Q, Q).
        """
        raise NotImplementedError

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return with_precision(self._matrix(), dtype or self.space.nodes.dtype)

    def _matrix(self) -> Tensor:
        matrix = self.at_nodes()
        if not isinstance(self.space, Grid):
            matrix = sandwich(self.space.analysis, matrix)
        if self.extra is None:
            return matrix
        synthesis = self.space.synthesis(self.extra)
        return sandwich(torch.cat([synthesis, identity(self.d, synthesis)]), matrix)

    def noise(self) -> Coupling:
        return CurveNoise(self.space)


class Integral(FunctionCoupling):
    """(T f)(t) = ∫ g(t, u) f(u) du, for a scalar GPyTorch kernel g: curves as smooth as g.

    It is a coupling, for `Separable`.

    Args:
        space: the `Grid` or `Basis` in which the curves are held, with d coordinates and Q nodes.
        kernel: g, on one column of positions.

    Raises:
        TypeError: if `space` is not a `Grid` or `Basis`, or `kernel` is not a scalar kernel.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernels.Integral(kernels.Grid(torch.linspace(0, 1, 5)), RBFKernel()).matrix.shape
        torch.Size([5, 5])
    """

    def __init__(self, space: FunctionSpace, kernel: Kernel) -> None:
        super().__init__(space)
        require_scalar(kernel, "kernel")
        self.kernel = kernel

    def _gram(self, t: Tensor) -> Tensor:
        points = follow(t[:, None], self.kernel)
        return scalar_gram(self.kernel, points, points).to(t.device)

    def at_nodes(self) -> Tensor:
        return self._gram(self.space.nodes)

    def _matrix(self) -> Tensor:
        if self.extra is not None and isinstance(self.space, Grid):  # g is known between the nodes
            return self._gram(torch.cat([self.extra, self.space.nodes]))
        return super()._matrix()

    def start(self, covariance: Tensor) -> None:
        values = sandwich(self.space.synthesis(self.space.nodes), covariance)
        start_scalar(self.kernel, self.space.nodes[:, None], values.diagonal().real.mean().item())


class Multiplication(FunctionCoupling):
    """(T f)(t) = h(t) f(t), for h ≥ 0: each position is learned on its own.

    It is a coupling, for `Separable`.

    Args:
        space: the `Grid` or `Basis` in which the curves are held, with d coordinates and Q nodes.
        function: h: a number, its values at the nodes, or a function or module of (Q, 1).

    Raises:
        TypeError: if `space` is not a `Grid` or `Basis`.
        ValueError: unless h is real, finite and ≥ 0 at each node.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernels.Multiplication(kernels.Grid(torch.linspace(0, 1, 5)), torch.exp).matrix.shape
        torch.Size([5, 5])
    """

    def __init__(
        self, space: FunctionSpace, function: Callable[[Tensor], Tensor] | ArrayLike = 1.0
    ) -> None:
        super().__init__(space)
        self.function = function if callable(function) else None
        values = None if callable(function) else as_tensor(function, "function")
        self.register_buffer("values", values)
        self.at_nodes()

    def at_nodes(self) -> Tensor:
        nodes = self.space.nodes
        points = follow(nodes[:, None], self)
        h = self.values if self.function is None else apply_to_points(self.function, points)
        is_valid = not h.is_complex() and ((h >= 0) & h.isfinite()).all()
        if not is_valid or h.numel() not in (1, len(nodes)):
            raise ValueError(f"function must be finite and ≥ 0 at each of the {len(nodes)} nodes.")
        return torch.diag(h.flatten().to(nodes.device) / self.space.weights)


class CurveNoise(FunctionCoupling):
    """What `fit` learns as noise on curves: a smooth deviation, and an error in each reading."""

    def __init__(self, space: FunctionSpace) -> None:
        super().__init__(space)
        self.smooth = Integral(space, ScaleKernel(MaternKernel(1.5)))
        self.readings = Isotropic(len(space.nodes))

    def at_nodes(self) -> Tensor:
        return self.smooth.at_nodes() + self.readings.matrix

    def start(self, covariance: Tensor) -> None:
        self.smooth.start(covariance)
        self.readings.start(sandwich(self.space.synthesis(self.space.nodes), covariance))


def space_of(module: nn.Module) -> FunctionSpace | None:
    return next((part for part in module.modules() if isinstance(part, FunctionSpace)), None)


def extended(kernel: OperatorKernel, t: Tensor) -> OperatorKernel:
    """A copy whose outputs are the values at t, followed by the coordinates."""
    plain = (Sum, Scaled, Modulated, Warped, Stock)
    for part in kernel.modules():
        on_functions = isinstance(part, Separable) and isinstance(part.coupling, FunctionCoupling)
        if isinstance(part, OperatorKernel) and not (on_functions or isinstance(part, plain)):
            raise ValueError(
                f"at= needs every term to have a coupling on functions, but one is a plain "
                f"{type(part).__name__}. Predict the coordinates and use space.evaluate."
            )
    result = snapshot(kernel, linked=True)
    for part in result.modules():
        if isinstance(part, FunctionCoupling):
            part.extra = t
    return result


def covariance_at(noise: nn.Module, space: FunctionSpace, t: Tensor, dtype: torch.dtype) -> Tensor:
    """A noise covariance between coordinates, carried over to the values at t."""
    if isinstance(noise, CurveNoise) and isinstance(space, Grid):
        matrix = noise.smooth._gram(t) + noise.readings.variance * identity(len(t), t)
        return with_precision(matrix, dtype)
    return sandwich(space.synthesis(t).to(dtype), noise(dtype))
