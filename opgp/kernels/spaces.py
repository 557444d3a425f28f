"""H = L² of an interval, in finitely many coordinates."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, require_finite, with_precision
from ..linalg.matrices import identity, mm, squared_modulus


class FunctionSpace(nn.Module):
    """Coordinates for functions that are known at quadrature nodes.

    Attributes:
        nodes, weights: the quadrature rule, (Q,).
        analysis: (d, Q), from values at the nodes to coordinates.
    """

    nodes: Tensor
    weights: Tensor
    analysis: Tensor

    def __init__(self, nodes: Tensor, weights: Tensor, analysis: Tensor) -> None:
        super().__init__()
        for name, value in {"nodes": nodes, "weights": weights, "analysis": analysis}.items():
            self.register_buffer(name, value)

    @property
    def d(self) -> int:
        return len(self.analysis)

    def synthesis(self, t: Tensor) -> Tensor:
        """(len(t), d), from coordinates to values at t."""
        raise NotImplementedError

    def positions(self, t: ArrayLike, name: str = "t") -> Tensor:
        positions = torch.atleast_1d(as_tensor(t, name)).to(self.nodes)
        if positions.ndim != 1:
            raise ValueError(f"{name} must be one-dimensional, not {tuple(positions.shape)}.")
        require_finite(positions, name, "positions must be finite")
        return positions

    def _apply_matrix(self, matrix: Tensor, values: ArrayLike, name: str) -> Tensor:
        values = with_precision(as_tensor(values, name), matrix.dtype).to(matrix.device)
        if values.shape[-1:] != matrix.shape[1:]:
            raise ValueError(
                f"{name} must have shape (..., {matrix.shape[1]}), not {tuple(values.shape)}."
            )
        return mm(values[..., None, :], matrix.T)[..., 0, :]

    def coordinates(self, curves: ArrayLike) -> Tensor:
        """Values at the nodes, (..., Q), as the y that models take, (..., d)."""
        return self._apply_matrix(self.analysis, curves, "curves")

    def evaluate(self, coordinates: ArrayLike, t: ArrayLike) -> Tensor:
        return self._apply_matrix(self.synthesis(self.positions(t)), coordinates, "coordinates")

    def norm(self, coordinates: ArrayLike) -> Tensor:
        """The L² norm of each function."""
        return (squared_modulus(self.evaluate(coordinates, self.nodes)) @ self.weights).sqrt()

    def directions(self, functions: ArrayLike) -> Tensor:
        """The `directions` that observe ∫ conj(a) f, for each a given at the nodes, (..., Q)."""
        return self._apply_matrix(
            self.synthesis(self.nodes).T * self.weights, functions, "functions"
        )

    @property
    def white_noise(self) -> Tensor:
        """(d, d): the covariance of the coordinates when the covariance operator is I."""
        return (self.analysis / self.weights) @ self.analysis.T


def quadrature(nodes: ArrayLike, weights: ArrayLike | None) -> tuple[Tensor, Tensor]:
    """The arguments of `Grid`, checked and in double precision."""
    t = as_tensor(nodes, "nodes").double()
    if t.ndim != 1 or len(t) < 2 or not (t.diff() > 0).all() or not t.isfinite().all():
        raise ValueError("nodes must be a vector of at least two finite, increasing numbers.")
    edges = torch.cat([t[:1], (t[1:] + t[:-1]) / 2, t[-1:]])
    w = edges.diff() if weights is None else as_tensor(weights, "weights").to(t)
    if w.shape != t.shape or not ((w > 0) & w.isfinite()).all():
        raise ValueError(f"weights must be {len(t)} positive numbers, one for each node.")
    return t, w


class Grid(FunctionSpace):
    """Functions as their values at increasing nodes, and linear between them.

    Args:
        nodes: (d,), possibly uneven.
        weights: positive quadrature weights; the trapezoid rule by default.
    """

    def __init__(self, nodes: ArrayLike, weights: ArrayLike | None = None) -> None:
        t, w = quadrature(nodes, weights)
        super().__init__(t, w, identity(len(t), t))

    def coordinates(self, curves: ArrayLike) -> Tensor:
        """The values themselves, gaps included."""
        return as_tensor(curves, "curves")

    def synthesis(self, t: Tensor) -> Tensor:
        """Linear interpolation, constant beyond the ends."""
        right = torch.searchsorted(self.nodes, t.detach().contiguous()).clamp(1, self.d - 1)
        share = ((t - self.nodes[right - 1]) / self.nodes.diff()[right - 1]).clamp(0, 1)
        return torch.lerp(self.analysis[right - 1], self.analysis[right], share[:, None])


class Basis(FunctionSpace):
    """Functions as coefficients in a real basis, which need not be orthonormal.

    Args:
        functions: maps positions (Q,) to the values of the d basis functions, (Q, d).
        grid: the quadrature rule for inner products, and where curves are given.
    """

    def __init__(self, functions: Callable[[Tensor], ArrayLike], grid: Grid) -> None:
        values = as_tensor(functions(grid.nodes), "functions(t)")
        if values.ndim != 2 or len(values) != grid.d or values.is_complex():
            raise ValueError(
                f"functions(t) must be real of shape ({grid.d}, d), not {tuple(values.shape)}."
            )
        roots = grid.weights.sqrt()
        weighted = roots[:, None] * values.to(roots)
        sizes = weighted.norm(dim=0).clamp_min(1e-300)
        if torch.linalg.matrix_rank(weighted / sizes) < values.shape[1]:
            raise ValueError("functions are not independent on grid; use fewer, or a finer grid.")
        analysis = torch.linalg.pinv(weighted / sizes) / sizes[:, None] * roots
        super().__init__(grid.nodes, grid.weights, analysis)
        self.functions = functions

    def synthesis(self, t: Tensor) -> Tensor:
        return as_tensor(self.functions(t), "functions(t)").to(t)
