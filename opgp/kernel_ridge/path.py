"""Ridge regression at many penalties, from one decomposition.

A matrix T with T K̃ T* = diag(μ) and T L̃ T* = diag(ν) gives (K̃ + λ L̃)⁻¹ = T* diag(s) T, with
s = 1/(μ + λν), for every λ. When K̃ and L̃ are Kronecker products, so is T.

Leaving out the row I changes the prediction there to leave the residual
y_I - (K̃c)_I + (K̃C⁻¹)_II ((C⁻¹)_II)⁻¹ c_I. If L̃ does not tie rows together, that is
((C⁻¹)_II)⁻¹ c_I.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike, as_tensor, with_precision
from .._utils.guards import guarded
from .._utils.memory import fits, require_memory
from ..data.layout import Layout
from ..data.observations import Observations
from ..linalg.dense import assemble
from ..linalg.independent import is_diagonal
from ..linalg.matrices import (
    cholesky,
    half_solve,
    identity,
    mm,
    on_outputs,
    on_points,
    sandwich,
    slices,
    squared_modulus,
)
from ..linalg.spectrum import kronecker_factors
from ..linalg.system import System
from ..linalg.terms import SeparableTerm, TensorTerm, multiplied_out
from ..models.held_out import BLOCK_JITTER, leave_one_out
from ..process.process import GaussianProcess
from ..solvers import Automatic, Dense, NotPositiveDefinite
from ..solvers.exact import exactly
from ..solvers.problem import Problem
from .single import Ridge, curve_space, ridge, weighted

_TYPICAL = 50  # penalties in a path
_DENSE_COST = 12  # of a dense decomposition, in units of N³


@dataclass(frozen=True, repr=False)
class RidgePath:
    """Ridge regressions at P penalties, which `ridge_path` returns.

    Attributes:
        kernel: a snapshot of the kernel.
        data: the observations, with L̃ as their noise.
        penalties: the penalties in the order given, (P,).
        loo_residuals: each row less its prediction from the others, (P, *y.shape), with NaN at
            gaps.
        norms: ‖F‖ in the RKHS at each penalty, (P,).
        objectives: the minimum of the objective at each penalty, (P,).

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> data = opgp.Observations([0.0, 0.5, 1.0, 1.5], [0.0, 0.5, 0.8, 1.0])
        >>> path = opgp.ridge_path(RBFKernel(), data, [0.01, 1.0, 100.0])
        >>> path.loo_residuals.shape, path[1].penalty
        (torch.Size([3, 4]), 1.0)
    """

    kernel: Kernel
    data: Observations
    penalties: Tensor
    loo_residuals: Tensor
    norms: Tensor
    objectives: Tensor

    def __repr__(self) -> str:
        return f"RidgePath({len(self.penalties)} penalties, best {self.best_penalty:g})"

    @property
    def loo_errors(self) -> Tensor:
        """The mean squared leave-one-out residual, (P,); for whole curves, in L²."""
        if (space := curve_space(self.kernel, self.data)) is not None:
            return space.norm(self.loo_residuals.nan_to_num()).square().mean(1)
        return squared_modulus(self.loo_residuals).flatten(1).nanmean(1)

    @property
    def best_penalty(self) -> float:
        """The penalty with the least leave-one-out error."""
        return self.penalties[self.loo_errors.argmin()].item()

    def __getitem__(self, i: int) -> Ridge:
        """Solves the regression at one of the penalties.

        Args:
            i: a position in `penalties`.

        Returns:
            The regression at `penalties[i]`.
        """
        return ridge(self.kernel, self.data, penalty=self.penalties[i].item())

    def best(self) -> Ridge:
        """Solves the regression with the least leave-one-out error.

        Returns:
            The regression at `best_penalty`.
        """
        return self[int(self.loo_errors.argmin())]


class _Pencil(NamedTuple):
    matrix: Tensor  # T
    inverse: Tensor
    signal: Tensor  # μ
    noise: Tensor  # ν

    @classmethod
    def of(cls, signal: Tensor, noise: Tensor | None) -> "_Pencil":
        """`noise` None is the identity."""
        variances = signal.real.new_ones(len(signal)) if noise is None else noise.diagonal().real
        if noise is None or (is_diagonal(noise) and (variances > 0).all()):
            scale, ones = variances.rsqrt(), torch.ones_like(variances)
            whitened = signal if noise is None else scale[:, None] * signal * scale
            values, vectors = torch.linalg.eigh(whitened)
            return cls(vectors.mH * scale, vectors / scale[:, None], values.clamp_min(0), ones)
        level = (signal.trace().real / noise.trace().real).nan_to_num(1.0, 1.0).item() or 1.0
        factor = cholesky(signal + level * noise)
        whiten = half_solve(factor, identity(len(factor), factor))
        values, vectors = torch.linalg.eigh(sandwich(whiten, signal))
        values = values.clamp(0, 1)
        return cls(vectors.mH @ whiten, factor @ vectors, values, (1 - values) / level)


_Results = tuple[Tensor, Tensor, Tensor]
"""Leave-one-out residuals (P, n, q), squared norms and objectives."""


def _scores(
    rotated: Tensor, precisions: Tensor, signal: Tensor, penalties: Tensor
) -> tuple[Tensor, Tensor]:
    """c* K̃ c and λ y* c, from N rotated values, their μ, and their precisions (N, P)."""
    energy, signal = squared_modulus(rotated).flatten(), signal.flatten()
    return (energy * signal) @ precisions.square(), penalties * (energy @ precisions)


def _kronecker_path(
    points: _Pencil, outputs: _Pencil, y: Tensor, penalties: Tensor, tied: bool
) -> Iterator[_Results]:
    """In the outputs' basis each output is a scalar problem, so the blocks are diagonal."""
    rotated = mm(mm(points.matrix, y), outputs.matrix.T)[..., None]
    signal = torch.outer(points.signal, outputs.signal)[..., None]
    noise = torch.outer(points.noise, outputs.noise)[..., None]
    squares = squared_modulus(points.matrix).T
    for chunk in slices(len(penalties), 2**21 // y.numel()):
        precisions = torch.addcmul(signal, noise, penalties[chunk]).reciprocal_()
        solution = rotated * precisions
        residuals = on_points(points.matrix.mH, solution).div_(on_points(squares, precisions))
        if tied:
            leverage = on_points(points.inverse * points.matrix.T, signal * precisions)
            misfit = on_points(points.inverse, rotated - signal * solution)
            residuals = misfit + leverage * residuals
        scores = _scores(rotated, precisions.flatten(0, 1), signal, penalties[chunk])
        yield on_outputs(outputs.inverse, residuals).movedim(-1, 0), *scores


def _dense_path(
    signal: System, noise: System, y: Tensor, penalties: Tensor, tied: bool
) -> _Results:
    matrices = assemble(signal, lower=False), assemble(noise, lower=False)
    try:
        pencil = _Pencil.of(*matrices)
    except NotPositiveDefinite:
        variances = matrices[1].diagonal().real
        level = (variances if variances.any() else matrices[0].diagonal().real).mean()
        pencil = _Pencil.of(matrices[0], matrices[1] + BLOCK_JITTER * (variances + level).diag())
    values = y.flatten()[signal.index, None]
    rotated = mm(pencil.matrix, values)
    precisions = torch.addr(pencil.signal[:, None], pencil.noise, penalties).reciprocal()
    solutions = mm(pencil.matrix.mH, rotated * precisions)
    fitted = mm(matrices[0], solutions)
    miss = (fitted + penalties * mm(matrices[1], solutions) - values)[:, penalties.argmax()]
    if miss.norm() > 1e-4 * values.norm():
        raise ValueError("y cannot occur: K̃ + L̃ is singular, and y lies outside its range.")

    def diagonal_blocks(left: Tensor, weights: Tensor) -> Tensor:
        """Of left · diag(weights) · T, for each column of weights: (P, n, q, q)."""
        left, right = signal.pad(left), signal.pad(pencil.matrix.mH).conj()
        rows = [mm((left[:, [a]] * right).flatten(0, 1), weights) for a in range(y.shape[1])]
        return torch.stack([row.unflatten(0, y.shape) for row in rows], 1).movedim(-1, 0)

    blocks = diagonal_blocks(pencil.matrix.mH, precisions)
    if signal.observed is not None:
        blocks = blocks + torch.diag_embed(~signal.observed)
    residuals = mm(torch.linalg.inv(blocks), signal.pad(solutions).movedim(-1, 0)[..., None])
    if tied:
        leverage = diagonal_blocks(pencil.inverse, pencil.signal[:, None] * precisions)
        residuals = signal.pad(values - fitted).movedim(-1, 0)[..., None] + mm(leverage, residuals)
    return residuals[..., 0], *_scores(rotated, precisions, pencil.signal, penalties)


def _one_by_one(kernel: Kernel, data: Observations, penalties: Tensor) -> Iterator[_Results]:
    for penalty in penalties.tolist():
        fit = ridge(kernel, data, penalty=penalty)
        held_out = leave_one_out(exactly(fit.process.conditioning(), "ridge_path"), "point")
        residuals = data.values - held_out.mean.reshape(data.values.shape)
        yield residuals[None], fit.norm.square()[None], fit.objective[None]


def _pencils(problem: Problem) -> tuple[_Pencil, _Pencil] | None:
    """For the points and for the outputs, if K̃ and L̃ are Kronecker products."""
    data, x = problem.data, problem.x
    if data.directions is not None or data.layout.observed is not None:
        return None
    noise, tied = problem.noise(), problem.noise_kernels
    if len(noise) > 1 or (tied and noise.any()) or any(rows is not None for _, rows in tied):
        return None
    kernels = [problem.kernel, *(kernel for kernel, _ in tied)]
    few = (term for kernel in kernels for term in kernel.terms(x[:1], x[:1]))
    if not all(isinstance(term, SeparableTerm | TensorTerm) for term in few):
        return None
    own, *others = (tuple(map(multiplied_out, kernel.terms(x, x))) for kernel in kernels)
    first = kronecker_factors(own)
    second = kronecker_factors(sum(others, ())) if tied else [None, noise[0]]
    with suppress(NotPositiveDefinite):
        if first is not None and second is not None:
            return _Pencil.of(first[0], second[0]), _Pencil.of(first[1], second[1])
    return None


def _paths(prior: GaussianProcess, data: Observations, penalties: Tensor) -> Iterator[_Results]:
    layout = Layout.by_row(data.observed, data.directions is not None, data.d)
    problem = prior.problem(data.replace(layout=layout))
    y = with_precision(data.values, problem.dtype).where(data.observed, 0)
    tied = bool(problem.noise_kernels)
    penalties, size = penalties.to(problem.x), int(data.observed.sum())
    cheapest = Automatic().cost(prior.problem(data))  # it also checks the shapes and the memory
    if (pencils := _pencils(problem)) is not None:
        yield from _kronecker_path(*pencils, y, penalties, tied)
        return
    memory = 8 * size * y.numel() * y.element_size()
    if not tied and (_TYPICAL * cheapest < _DENSE_COST * size**3 or not fits(memory, y.device)):
        yield from _one_by_one(prior.kernel, data, penalties)
        return
    require_memory(
        memory, y.device, "This path", "Use fewer points, or call ridge for each penalty."
    )
    system = Dense().system(problem)
    count = len(problem.kernel.terms(problem.x[:1], problem.x[:1]))
    signal = replace(system, terms=system.terms[:count], noise=torch.zeros_like(system.noise))
    nothing = system.terms[0].scale(y.real.new_zeros(()))
    noise = replace(system, terms=system.terms[count:] or (nothing,))
    yield _dense_path(signal, noise, y, penalties, tied)


@guarded
@torch.no_grad()
def ridge_path(kernel: Kernel, data: Observations, penalties: ArrayLike) -> RidgePath:
    """`ridge` at each of the positive `penalties`, with the errors of leaving out one row.

    With a separable kernel, complete data and separable L̃ it costs O(n³ + d³), and then
    O(n² d + n d²) for each penalty. Otherwise it decomposes the dense matrices once, or solves
    each penalty by itself if fifty such solves cost less.

    Args:
        kernel: a kernel with as many outputs as the data.
        data: the observations. Their noise is L̃; if they have none, L̃ is the identity.
        penalties: positive numbers, (P,).

    Returns:
        The residuals, errors and norms at each penalty, and the best penalty.

    Raises:
        TypeError: if `data` is not an `Observations`.
        ValueError: if a penalty is not positive and finite, `data` has no rows, or y cannot occur.
        MemoryError: if the decomposition cannot fit.

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> data = opgp.Observations([0.0, 0.5, 1.0, 1.5], [0.0, 0.5, 0.8, 1.0])
        >>> opgp.ridge_path(RBFKernel(), data, [0.01, 1.0, 100.0]).best_penalty
        0.01
    """
    values = torch.atleast_1d(as_tensor(penalties, "penalties"))
    is_list = values.ndim == 1 and len(values) and not values.is_complex()
    if not (is_list and ((values > 0) & values.isfinite()).all()):
        raise ValueError("penalties must be a list of positive numbers.")
    data = weighted(kernel, data)
    prior = GaussianProcess(kernel, complex=data.dtype.is_complex)
    prior.kernel.output_space(prior.problem(data).x)  # any weights are drawn before the copy
    prior = prior.snapshot()
    residuals, norms, objectives = map(torch.cat, zip(*_paths(prior, data, values), strict=True))
    shape = len(values), len(data), *data.row_shape
    residuals = residuals.masked_fill(~data.observed, torch.nan).reshape(shape)
    return RidgePath(prior.kernel, data, values, residuals, norms.sqrt(), objectives)
