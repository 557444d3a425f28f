"""C⁻¹ by conjugate gradients, in coordinates where the noise is white.

If one separable term is observed in full, those also make the outputs independent, and one Nyström
factor of the scalar kernel preconditions all.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._utils.devices import fixed_order
from .._utils.memory import available, require_memory, tile_size
from ..linalg.decoupled import sole_separable
from ..linalg.krylov import LowRank, Solution, conjugate_gradients, dots, log_quadratures
from ..linalg.matrices import half_solve, mm, on_rows, sandwich, slices
from ..linalg.terms import multiplied_out, total
from .lazy import LazySystem, padded_factor
from .products import Gram
from .workers import Workers

if TYPE_CHECKING:
    from .iterative import Iterative


def _is_kronecker(lazy: LazySystem) -> bool:
    system = lazy.system
    plain = system.directions is None and system.observed is None and len(system.noise) == 1
    return plain and sole_separable(system.terms) is not None


def preconditioner_points(lazy: LazySystem, solver: "Iterative") -> int:
    """How many points the preconditioner takes."""
    system, device = lazy.system, lazy.problem.x.device
    (n, q), (u, d) = system.shape, system.grid
    height, each = (n, 1) if _is_kronecker(lazy) else (n * q, d)
    size = system.dtype.itemsize
    rank = solver.rank or int(min(10 * height**0.5, available(device) / (4 * size * height)))
    rank = each * min(max(rank // each, 1), u)
    require_memory(
        size * (height * rank + 12 * n * max(q, d) * (solver.probes + 1)) + 48 * rank**2,
        device,
        f"solver={solver} on {system.size:,} values",
        "Lower its rank, or use solver=opgp.solvers.Inducing(points=...).",
    )
    return rank // each


class Krylov:
    """C⁻¹, at fixed values of everything."""

    @torch.no_grad()
    def __init__(self, lazy: LazySystem, solver: "Iterative") -> None:
        self.solver, self.workers = solver, Workers(solver.distributed)
        self.system, self.gram = lazy.system.detach(), Gram(lazy, self.workers)
        self.white, self.noise_logdet = (part.detach() for part in lazy.whitener)
        x, self.kronecker = lazy.problem.x, _is_kronecker(lazy)
        self.tolerance = solver.tolerance or (1e-6 if x.dtype == torch.float64 else 1e-3)
        if solver.distributed:
            probe = total(term.dense() for term in lazy.problem.terms(x[:2], x[:2]))
            self.workers.require_same(x, lazy.residual, self.system.noise, probe)
        wanted = torch.tensor(preconditioner_points(lazy, solver), device=x.device)
        chosen = fixed_order(len(x), x.device)[: int(self.workers.agree(wanted))]
        gains = x.new_ones(1)
        if self.kronecker:
            coupling = multiplied_out(self.system.terms[0]).tensors[1]
            gains, rotation = torch.linalg.eigh(sandwich(self.white[0], coupling))
            self.white = mm(rotation.mH, self.white)
        self.preconditioner = LowRank(self._features(lazy, chosen), gains.clamp_min(0))

    def _features(self, lazy: LazySystem, chosen: Tensor) -> Tensor:
        system, x = self.system, lazy.problem.x

        def cross(at: Tensor) -> Tensor:
            terms = lazy.problem.terms(x[at], x[chosen], at, chosen)
            if self.kronecker:
                return terms[0].tensors[0][:, None]
            return total(term.dense() for term in terms).flatten(2)

        factor, (n, q) = padded_factor(cross(chosen).flatten(0, 1))[0], system.shape
        points = system.point_of_row
        dtype = factor.dtype if self.kronecker else torch.promote_types(factor.dtype, system.dtype)
        features = factor.new_empty(n, 1 if self.kronecker else q, len(factor), dtype=dtype)
        for part in slices(n, 4 * tile_size(x.device) // features[0].numel() + 1):
            values = cross(points[part])
            if system.directions is not None:
                values = mm(system.directions[part], values)
            if not self.kronecker:
                values = mm(self.white if len(self.white) == 1 else self.white[part], values)
            features[part] = half_solve(factor, values.flatten(0, 1).mH).mH.reshape(values.shape)
        return features.flatten(0, 1)

    def whiten(self, vectors: Tensor) -> Tensor:
        """The system's vectors as those of the iteration."""
        values = on_rows(self.white, vectors)
        return values if self.kronecker else values.flatten(0, 1)[:, None]

    def restore(self, solution: Tensor) -> Tensor:
        """The adjoint of `whiten`."""
        return on_rows(self.white.mH, solution.reshape(*self.system.shape, -1))

    def _operator(self, vectors: Tensor) -> Tensor:
        system = self.system
        signal = system.observe(self.gram.matmul(system.spread(self.restore(vectors))))
        return vectors + self.whiten(signal)

    @torch.no_grad()
    def iterate(self, rhs: Tensor, excess: Any = None) -> Solution:
        """By default until each residual is `tolerance` times its right-hand side."""
        rhs = rhs.to(torch.promote_types(rhs.dtype, self.system.dtype))
        sizes = dots(rhs, rhs).sum(0).clamp_min(torch.finfo(rhs.dtype).tiny)

        def agreed(x: Tensor, r: Tensor, error: Tensor) -> float:
            if excess is not None:
                return self.workers.agree(excess(x, r, error)).item()
            worst = (dots(r, r).sum(0) / sizes).max().sqrt()
            return self.workers.agree(worst).item() / self.tolerance

        limit = self.solver.max_iterations
        found = conjugate_gradients(self._operator, self.preconditioner.solve, rhs, agreed, limit)
        return found._replace(values=self.workers.agree(found.values))

    def solve(self, rhs: Tensor) -> Tensor:
        return self.restore(self.iterate(self.whiten(rhs)).values)

    @torch.no_grad()
    def with_probes(self, rhs: Tensor) -> tuple[Tensor, Solution, Tensor]:
        """Solves for whitened `rhs` and for probes z of covariance P.

        Returns:
            P⁻¹ z, all solutions, and each probe's estimate of log det C.
        """
        like, count = rhs.new_empty(0, dtype=self.system.dtype), self.solver.probes
        generator = torch.Generator().manual_seed(self.solver.seed)
        probes = self.preconditioner.draw(count, like, generator)
        smoothed = self.preconditioner.solve(probes)
        found = self.iterate(torch.cat([rhs, probes], -1))
        rest = (dots(probes, smoothed) * log_quadratures(found.lanczos)[:, -count:]).sum(0)
        estimates = rest.to(self.noise_logdet) + self.preconditioner.logdet + self.noise_logdet
        return smoothed, found, self.workers.agree(estimates)

    @cached_property
    def logdet_error(self) -> float:
        nothing = self.whiten(self.white.new_zeros(*self.system.shape, 1))
        return self.with_probes(nothing)[2].std().item() / self.solver.probes**0.5
