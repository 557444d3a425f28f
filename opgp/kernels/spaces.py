"""H = L² of an interval, in finitely many coordinates."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, require_finite, with_precision
from ..linalg.matrices import identity, mm, squared_modulus


class FunctionSpace(nn.Module):
    """Coordinates for functions that are known at quadrature nodes.

    Args:
        nodes: of the quadrature rule, (Q,). All three arguments are kept as attributes.
        weights: of the quadrature rule, (Q,).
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
        """The number of coordinates."""
        return len(self.analysis)

    def synthesis(self, t: Tensor) -> Tensor:
        """The matrix from coordinates to values.

        Args:
            t: positions, (m,), as `positions` returns them.

        Returns:
            The matrix, (m, d).
        """
        raise NotImplementedError

    def positions(self, t: ArrayLike, name: str = "t") -> Tensor:
        """Checks and converts positions in the interval.

        Args:
            t: a number or (m,).
            name: what error messages call t.

        Returns:
            The positions, (m,), with the precision and device of the nodes.

        Raises:
            ValueError: if t has more than one axis or is not finite.
        """
        positions = torch.atleast_1d(as_tensor(t, name)).to(self.nodes)
        if positions.ndim != 1:
            raise ValueError(f"{name} must be one-dimensional, not {tuple(positions.shape)}.")
        require_finite(positions, name, "positions must be finite")
        return positions

    def coordinates(self, curves: ArrayLike) -> Tensor:
        """Curves as the y that models take.

        Args:
            curves: values at the nodes, (..., Q).

        Returns:
            Their coordinates, (..., d).

        Raises:
            ValueError: if the last axis does not have length Q.
        """
        return _applied(self.analysis, curves, "curves")

    def evaluate(self, coordinates: ArrayLike, t: ArrayLike) -> Tensor:
        """The values of functions at any positions.

        Args:
            coordinates: of the functions, (..., d).
            t: positions, a number or (m,).

        Returns:
            The values, (..., m).

        Raises:
            ValueError: if a shape is wrong or t is not finite.
        """
        return _applied(self.synthesis(self.positions(t)), coordinates, "coordinates")

    def norm(self, coordinates: ArrayLike) -> Tensor:
        """The L² norm of each function.

        Args:
            coordinates: of the functions, (..., d).

        Returns:
            The norms under the quadrature rule, (...).

        Raises:
            ValueError: if the last axis does not have length d.
        """
        return (squared_modulus(self.evaluate(coordinates, self.nodes)) @ self.weights).sqrt()

    def directions(self, functions: ArrayLike) -> Tensor:
        """The `directions` that observe the integrals ∫ conj(a) f.

        Args:
            functions: each a at the nodes, (..., Q).

        Returns:
            A direction for each, (..., d).

        Raises:
            ValueError: if the last axis does not have length Q.
        """
        return _applied(self.synthesis(self.nodes).T * self.weights, functions, "functions")

    @property
    def white_noise(self) -> Tensor:
        """(d, d): the covariance of the coordinates when the covariance operator is I."""
        return (self.analysis / self.weights) @ self.analysis.T


def _rows(values: ArrayLike, name: str, length: int) -> Tensor:
    rows = as_tensor(values, name)
    if rows.shape[-1:] != (length,):
        raise ValueError(f"{name} must have shape (..., {length}), not {tuple(rows.shape)}.")
    return rows


def _applied(matrix: Tensor, values: ArrayLike, name: str) -> Tensor:
    rows = with_precision(_rows(values, name, matrix.shape[1]), matrix.dtype).to(matrix.device)
    return mm(rows[..., None, :], matrix.T)[..., 0, :]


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
        weights: positive quadrature weights, (d,); the trapezoid rule by default.

    Raises:
        ValueError: unless there are at least two finite, increasing nodes, with a positive weight
            for each.

    Examples:
        >>> from opgp import kernels
        >>> grid = kernels.Grid([0.0, 1.0, 3.0])
        >>> grid.weights.tolist()
        [0.5, 1.5, 1.0]
        >>> grid.evaluate([0.0, 2.0, 4.0], [0.5, 2.0]).tolist()
        [1.0, 3.0]
    """

    def __init__(self, nodes: ArrayLike, weights: ArrayLike | None = None) -> None:
        t, w = quadrature(nodes, weights)
        super().__init__(t, w, identity(len(t), t))

    def coordinates(self, curves: ArrayLike) -> Tensor:
        """Curves as the y that models take.

        Args:
            curves: values at the nodes, (..., d).

        Returns:
            The values themselves, gaps included.

        Raises:
            ValueError: if the last axis does not have length d.
        """
        return _rows(curves, "curves", self.d)

    def synthesis(self, t: Tensor) -> Tensor:
        """Linear interpolation, constant beyond the ends.

        Args:
            t: positions, (m,), as `positions` returns them.

        Returns:
            The matrix from values at the nodes to values at t, (m, d).
        """
        right = torch.searchsorted(self.nodes, t.detach().contiguous()).clamp(1, self.d - 1)
        share = ((t - self.nodes[right - 1]) / self.nodes.diff()[right - 1]).clamp(0, 1)
        return torch.lerp(self.analysis[right - 1], self.analysis[right], share[:, None])


class Basis(FunctionSpace):
    """Functions as coefficients in a real basis, which need not be orthonormal.

    Args:
        functions: maps positions (Q,) to the values of the d basis functions, (Q, d).
        grid: the quadrature rule for inner products, and where curves are given.

    Raises:
        ValueError: if the values are not real of shape (Q, d), or the functions are not independent
            on the grid.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> grid = kernels.Grid([0.0, 1.0, 2.0])
        >>> basis = kernels.Basis(lambda t: torch.stack([t**0, t], 1), grid)
        >>> basis.coordinates([1.0, 3.0, 5.0]).round().tolist()
        [1.0, 2.0]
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
