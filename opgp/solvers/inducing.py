"""The collapsed variational bound, from sums over the data.

With K_uu = L L* at the inducing points, W N W* = I and Φ = W A K_fu L⁻*, the data enter through
G = Φ*Φ, c = Φ* W r and τ = tr(W A K_ff A* W*). The bound is the density of r under N + W⁻¹ΦΦ*W⁻*,
less (τ - tr G)/2. It needs only the inner system I + G.

For one term k ⊗ B on complete rows with noise w_i Σ, L and Φ are Kronecker products. The sums are
then those of the scalar kernel, and the inner system is I + G ⊗ B̃ for a (d, d) matrix B̃. Any other
problem is the case in which the second factors are the number 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Number
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, as_inputs, some, spread
from .._utils.memory import require_memory, tile_size
from ..linalg.decoupled import sole_separable
from ..linalg.factorization import Extent, is_joint, outer
from ..linalg.inverse import Inverse, Report
from ..linalg.matrices import (
    NotPositiveDefinite,
    half_solve,
    hermitian_product,
    identity,
    mm,
    on_outputs,
    on_points,
    on_rows,
    sandwich,
    squared_modulus,
)
from ..linalg.system import System
from ..linalg.terms import (
    DenseTerm,
    Noise,
    SeparableTerm,
    Term,
    Terms,
    flatten,
    multiplied_out,
    total,
)
from .base import Conditioning, Solver, gaussian_density, require_count
from .choice import PerOutput
from .deferred import deferred
from .lazy import LazySystem, padded_factor
from .problem import Problem

FIRST_COUNT = 256
"""The fewest points that are taken if no count is given."""
_MISSED = 0.05  # of the noise: the variance that so many points may miss
_FEATURES = 2048  # beyond which only a failed fit brings more


def spread_out(x: Tensor, count: int) -> Tensor:
    """Up to `count` distinct rows, each the farthest from those before it."""
    x = some(x.detach(), 50 * count)
    scaled = (x - x.mean(0)) / spread(x)
    gaps, chosen = x.new_full((len(x),), torch.inf), [scaled.square().sum(1).argmin()]
    while len(chosen) < count:
        squares = (scaled - scaled[chosen[-1]]).square().sum(1)
        gap, farthest = torch.minimum(gaps, squares, out=gaps).max(0)
        if gap == 0:
            break
        chosen.append(farthest)
    return x[torch.stack(chosen)]


class _Sums(NamedTuple):
    gram: Tensor
    projection: Tensor
    trace: Tensor


def _is_separable(system: System) -> bool:
    """Whether scalar features serve. They cannot give each row's noise a gradient of its own."""
    if system.directions is not None or system.observed is not None:
        return False
    by_row = len(system.noise) > 1 and (system.noise.requires_grad or system.levels is None)
    return not by_row and sole_separable(system.terms) is not None


@dataclass(frozen=True)
class _Split:
    """W A K = readout · first ⊗ white · coupling, with `first` the kernel as `dense` gives it."""

    lazy: LazySystem
    separable: bool

    def dense(self, terms: Terms) -> Tensor:
        if self.separable:
            return terms[0].tensors[0][..., :, None, :, None]
        return total(term.dense() for term in terms)

    @property
    def readout(self) -> Tensor:
        """A matrix for each row, or one for all."""
        white, directions = self.lazy.whitener[0], self.lazy.system.directions
        if self.separable:
            return (white[:, :1, :1] / white[0, 0, 0]).real.detach()
        return white if directions is None else mm(white, directions)

    def outputs(self, terms: Terms) -> tuple[Tensor, Tensor]:
        """`white` and `coupling`."""
        white = self.lazy.whitener[0]
        if self.separable:
            return white[0], multiplied_out(terms[0]).tensors[1]
        return identity(1, white.real), identity(1, white.real)


def _sums(split: _Split, whitened: Tensor, z: Tensor, factor: Tensor, known: _Sums | None) -> _Sums:
    lazy, readout, fixed, size = split.lazy, split.readout, factor.detach(), len(factor)
    x, points = lazy.problem.x, lazy.system.point_of_row
    step = max(2 * tile_size(x.device) // size, size) // max(readout.shape[1:]) + 1
    values = whitened.reshape(len(points), readout.shape[1], -1).split(step)
    readouts = [readout] * len(values) if len(readout) == 1 else readout.split(step)
    chunks = list(zip(points.split(step), x[points].split(step), values, readouts, strict=True))

    def features(at: Tensor, own: Tensor, a: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """W A K_fu and the share of τ."""
        cross = split.dense(lazy.problem.terms(own, z, at)).flatten(2)
        alone = lazy.problem.terms(own[:, None], own[:, None], at[:, None], at[:, None])
        trace = (mm(a, split.dense(alone)[:, 0, :, 0]) * a.conj()).real.sum()
        return mm(a, cross).flatten(0, 1), trace

    if known is None or len(known.gram) != size:
        with torch.no_grad():
            sums = 3 * [x.new_zeros(())]
            for at, own, y, a in chunks:
                cross, trace = features(at, own, a, z)
                phi = half_solve(fixed, cross.mH)
                parts = hermitian_product(phi, phi.mH), mm(phi, y.flatten(0, 1)), trace
                sums = [before + part for before, part in zip(sums, parts, strict=True)]
            known = _Sums(*sums)

    shared: list[Tensor] = []

    def share(at: Tensor, gram: Tensor, projection: Tensor, *inputs: Tensor) -> Iterator[Tensor]:
        to_trace, own, y, a, z = inputs
        if not shared or shared[0] is not gram:  # the same for every piece of a backward pass
            inner = half_solve(fixed, gram + gram.mH, adjoint=True)
            shared[:] = gram, half_solve(fixed, inner.mH, adjoint=True)
        cross, trace = features(at, own, a, z)
        pulled = mm(cross, half_solve(fixed, projection, adjoint=True))
        quadratic = (cross.conj() * mm(cross.detach(), shared[1])).real.sum()
        yield quadratic + (pulled.conj() * y.flatten(0, 1)).real.sum() + to_trace * trace

    pieces = [(partial(share, at), (*inputs, z)) for at, *inputs in chunks]
    gram, projection, trace = deferred(known, pieces, lazy.leaves)
    if not factor.requires_grad:
        return _Sums(gram, projection, trace)
    change = half_solve(factor, fixed)  # the identity, with the gradient of L⁻¹
    return _Sums(sandwich(change, gram), mm(change, projection), trace)


def _unwhiten(factor: Tensor, unmix: Tensor, values: Tensor, count: int) -> Tensor:
    """L⁻* applied to vectors of the inner system, as values at `count` points."""
    columns = half_solve(factor, on_outputs(unmix.mH, values).flatten(1), adjoint=True)
    return columns.reshape(count, -1, values.shape[-1])


@dataclass(frozen=True)
class Variational(Conditioning):
    """x holds the inducing points, L is `factor` ⊗ `unmix`⁻¹, and `inner` inverts I + G ⊗ B̃."""

    points: Tensor
    factor: Tensor
    unmix: Tensor
    inner: Inverse
    sums: _Sums
    bound: Tensor
    summary: Report

    def detach(self) -> Self:
        plain = {name: t.detach() for name, t in vars(self).items() if isinstance(t, Tensor)}
        inner = self.inner.attach(self.inner.system.detach())
        sums = _Sums(*(part.detach() for part in self.sums))
        return replace(self, **plain, inner=inner, sums=sums)  # type: ignore[arg-type]

    @property
    def report(self) -> Report:
        return self.summary

    @property
    def x(self) -> Tensor:
        return self.points

    def _whiten(self, values: Tensor) -> Tensor:
        """L⁻¹ applied to values at the points, as vectors of the inner system."""
        columns = half_solve(self.factor, values.reshape(len(self.factor), -1))
        return on_outputs(self.unmix, columns.unflatten(1, (len(self.unmix), values.shape[-1])))

    def _scalar(self, cross: Terms) -> SeparableTerm | None:
        """`cross` as one separable term, if L is split in the same way."""
        return sole_separable(cross) if len(self.factor) == len(self.points) else None

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        """X X* - X (I + G ⊗ B̃)⁻¹ X*, for X = cross · L⁻*."""
        known: Term
        if (term := self._scalar(cross)) is not None:
            k, b = half_solve(self.factor, term.kernel.mH).mH, mm(term.coupling, self.unmix.mH)
            known, block = SeparableTerm(k, b), "joint" if is_joint(extent) else extent
            seen = outer(k[:, None], k[:, None], extent) * outer(b[None], b[None], block)
        else:
            columns = total(term.adjoint().dense() for term in cross).flatten(2)
            known = DenseTerm(self._whiten(columns).unflatten(2, variances.shape)).adjoint()
            seen = outer(side := known.dense().flatten(2), side, extent)
        return seen - self.inner.explain((known,), extent)

    def explain_cost(self, cross: Terms) -> int:
        width = 1 if self._scalar(cross) else len(self.unmix) * cross[0].shape[1]
        return 4 * len(self.factor) * width + self.inner.factorization.explain_cost(cross)

    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        system = self.inner.system
        summary = self._whiten(self.with_noise_kernels(values, noise, skip))
        # The summary has the jitter as noise.
        deviations = (self.summary.jitter * squared_modulus(self.factor).sum(1)).sqrt()
        padding = on_points(half_solve(self.factor, deviations.diag()), noise(*system.shape))
        unsure = self.inner.solve(system.simulate(system.terms[0].draw(noise), noise))
        return _unwhiten(self.factor, self.unmix, summary + padding - unsure, len(values))


def _invert(gram: Tensor, coupling: Tensor) -> Inverse:
    """I + gram ⊗ coupling. The gram is graded, and only Cholesky keeps its small entries."""
    system = System((SeparableTerm(gram, coupling),), identity(len(coupling), gram.real)[None])
    rounding = torch.finfo(gram.dtype).eps * (gram.trace() * coupling.trace()).real
    inverse = Inverse.of(system, PerOutput() if rounding > 1e-6 else None)
    if inverse.report.jitter:  # it would shrink the variances
        raise NotPositiveDefinite("The noise is too small for inducing points at this precision.")
    return inverse


class Inducing(Solver):
    """The collapsed variational bound of Titsias (2009): time linear in n, and memory O(M²).

    One separable term on complete rows, with shared noise or a fixed level for each row, costs
    about as much as one output.

    It needs noise on every value. `fit` raises a `ValueError` if the points are too few.

    Args:
        points: where the process is summarised, like x; or how many of the data's points to use,
            which are then spread as evenly as possible. By default as many as are needed, from 256
            up. Each brings d of the M inducing values. A tensor that requires a gradient gets one.

    Raises:
        ValueError: if `points` is empty or is a number that is not whole and at least 1, or, when
            it is used, the points have other columns than x.
        NotPositiveDefinite: when it is used, if the noise is zero, singular or too small for the
            precision.
        MemoryError: when it is used, if the inducing values do not fit.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Inducing(2)).report.is_bound
        True
    """

    def __init__(self, points: int | ArrayLike | None = None) -> None:
        self.points: int | Tensor | None = None
        if isinstance(points, Number):
            require_count("points", points)
        if isinstance(points, Integral):
            self.points = int(points)
        elif points is not None:
            self.points = as_inputs(points, "points")
        if isinstance(self.points, Tensor) and not len(self.points):
            raise ValueError("points is empty.")

    def __repr__(self) -> str:
        count = f"<{len(self.points)} given>" if isinstance(self.points, Tensor) else self.points
        return "Inducing()" if count is None else f"Inducing(points={count})"

    @torch.enable_grad()  # to see which noise needs a gradient
    def width(self, problem: Problem) -> int:
        """How many features each point brings.

        Args:
            problem: the observations under a prior.

        Returns:
            1 for a separable term that keeps its structure, and otherwise the number of outputs.
        """
        return 1 if _is_separable(LazySystem(problem, self).system) else problem.data.d

    def _count(self, problem: Problem, width: int) -> int:
        """Of the points, or the least if that is open. Raises `MemoryError` if they cannot fit."""
        x, points = problem.x, self.points
        count = len(points) if isinstance(points, Tensor) else min(points or FIRST_COUNT, len(x))
        d = problem.data.d
        numbers = 12 * ((count * width) ** 2 + count * d + d**2)
        require_memory(
            numbers * x.element_size() * (1 + problem.data.dtype.is_complex),
            x.device,
            f"solver={self}, with {count * d:,} inducing values,",
            "Use fewer points.",
        )
        return count

    @torch.no_grad()
    def enough(self, problem: Problem) -> int:
        """How many points it takes for little of the variance to be missed.

        The count starts at 256, or at that of `points`, and is doubled until the variance missed in
        up to 1,000 rows is at most 5% of the noise. It is not doubled past 2,048 features, of which
        a point brings one for a separable problem and otherwise d.

        Args:
            problem: the prior and the observations.

        Returns:
            The count, which is at most the number of the data's points.

        Raises:
            MemoryError: if the first count does not fit.
            NotPositiveDefinite: if a count is tried and the noise is zero, singular or too small.
        """
        width, data = self.width(problem), problem.data
        count = self._count(problem, width)
        sample = replace(problem, data=data.take(some(data.layout.rows, 1000)))
        while count < len(problem.x) and 2 * count * width <= _FEATURES:
            if self._summarise(sample, spread_out(problem.x, count), None)[1] <= _MISSED:
                break
            count *= 2
        return min(count, len(problem.x))

    def _points(self, problem: Problem) -> Tensor:
        x, points, count = problem.x, self.points, self._count(problem, self.width(problem))
        if not isinstance(points, Tensor):
            return spread_out(x, self.enough(problem) if points is None else count)
        if points.shape[1] != x.shape[1] and not problem.kernel.ragged:
            raise ValueError(
                f"The inducing points have {points.shape[1]} columns, but x {x.shape[1]}."
            )
        return points.to(x).clone()

    def _flops(self, problem: Problem, count: int, width: int) -> float:
        size, shared = count * width, problem.data.d // width  # outputs that share a feature
        each = size * ((4.0 * size + 1000) / shared + 6) + 6 * shared
        return problem.data.y.numel() * each + 20.0 * (size**3 + shared**3)

    def cost(self, problem: Problem) -> float:
        width = self.width(problem)
        return self._flops(problem, self._count(problem, width), width)

    def log_prob(self, problem: Problem) -> Tensor:
        return self.condition(problem.frozen()).bound

    def condition(self, problem: Problem, known: Variational | None = None) -> Variational:
        chosen = known is not None and not isinstance(self.points, Tensor)
        z = known.points if known is not None and chosen else self._points(problem)
        return self._summarise(problem, z, None if known is None else known.sums)[0]

    def _summarise(
        self, problem: Problem, z: Tensor, known: _Sums | None
    ) -> tuple[Variational, float]:
        """With the variance that the points z miss, as a share of the noise."""
        lazy = LazySystem(problem, self)
        split, terms = _Split(lazy, _is_separable(lazy.system)), problem.terms(z, z)
        factor, jitter = padded_factor(flatten(split.dense(terms)))
        white, coupling = split.outputs(terms)
        unmix = half_solve(padded_factor(coupling, 0)[0], identity(len(coupling), coupling))
        mixing = mm(white, mm(coupling, unmix.mH))  # the second factor of Φ
        whitened = on_rows(lazy.whitener[0], lazy.residual)
        sums = _sums(split, whitened, z, factor, known)
        inner = _invert(sums.gram, mm(mixing.mH, mixing))
        projection = on_outputs(mixing.mH, sums.projection[..., None])
        explained, logdet = inner.quadratic_logdet(projection)
        kept = sums.gram.trace().real * squared_modulus(mixing).sum()
        lost, size = sums.trace * sandwich(white, coupling).trace().real - kept, lazy.system.size
        exponent = squared_modulus(whitened).sum() - explained[0] + lazy.whitener[1] + logdet + lost
        bound = gaussian_density(exponent, size, lazy.residual.is_complex())
        weights = _unwhiten(factor, unmix, inner.solve(projection), len(z))
        missed = max(lost.item(), 0) / size
        reason = (
            f"solver={self} was asked for. The variance that its {inner.system.size:,} inducing "
            f"values miss is {missed:.2g} of the noise, on average"
        )
        flops = self._flops(problem, len(z), len(factor) // len(z))
        report = Report("inducing points", reason, flops, jitter, is_bound=True)
        return Variational(problem, weights, z, factor, unmix, inner, sums, bound, report), missed
