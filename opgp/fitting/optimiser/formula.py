"""The log density of a lowered kernel, with derivatives in closed form and no call of a module."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._utils.arrays import unpack
from ...kernels import Covariance, VaryingNoise
from ...kernels.slopes import Slope
from ...kernels.symbolic import SymbolicTerm
from ...kernels.varying import bounded_scales
from ...linalg.inverse import Inverse
from ...linalg.matrices import mm
from ...linalg.system import System
from ...linalg.terms import SeparableTerm
from ...solvers import Automatic
from ...solvers.base import gaussian_density
from ...solvers.problem import Problem
from ...solvers.sites import Propagation
from .blocks import Array, Free, LearnedCovariance, Positive, host
from .candidate import Candidate
from .density import Density, freedom_of, information_of

_CALLS = 5e7  # operations that take as long as the calls of a step


class _NoFormula(Exception):
    pass


def density_of(candidate: Candidate) -> Density:
    """A `Formula` if the model has one."""
    try:
        return (SiteFormula if isinstance(candidate.solver, Propagation) else Formula)(candidate)
    except _NoFormula:
        return Density(candidate)


class Formula(Density):
    """Σ k_t(s, s') B_t, noise and a constant mean, if each trainable part has a `source`.

    The gradients in K_t, B_t and the noise are the factorization's. The formulas' slopes and the
    blocks take them on to the coordinates.
    """

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        problem, solver = candidate.problem, candidate.solver
        solver = solver.inner if isinstance(solver, Propagation) else solver
        if not isinstance(solver, Automatic) or solver.chain(problem) is not None:
            raise _NoFormula
        self.request = solver.request
        if problem.data.layout.directions != "none" or problem.noise_kernels:
            raise _NoFormula
        self.positives = {id(b.raw): b for b in self.blocks if type(b) is Positive}
        self.covariances = {
            id(b.module): b for b in self.blocks if isinstance(b, LearnedCovariance)
        }
        self.like = problem.x
        with torch.enable_grad():
            self._lower(problem)
        n, d = len(problem.x), problem.data.d
        count = sum(block.count if block.whole else 1 for block in self.blocks)
        work = n * d * count * (4 * n + 2 * count + 200)
        self.follows = all(b.whole for b in self.blocks) and work < _CALLS + 2 * candidate.cost

    def _lower(self, problem: Problem) -> None:
        """Whatever still needs a gradient once the sources are replaced has no formula."""
        self.terms: list[SymbolicTerm] = []
        for term in problem.kernel.lower(problem.x, problem.x):
            if not isinstance(term, SymbolicTerm) or not isinstance(term.unit, SeparableTerm):
                raise _NoFormula
            self.terms.append(term)
        fixed, self.noises = [], []
        for source in problem.data.sources:
            learned = source.rows is None and type(source.module) in (Covariance, VaryingNoise)
            if learned and id(source.module) in self.covariances:
                self.noises.append(self.covariances[id(source.module)])
            else:
                fixed.append(source)
        modules: list[Any] = [block.module for block in self.noises]
        varying = [module for module in modules if isinstance(module, VaryingNoise)]
        whole = varying or not all(module.diagonal for module in modules)
        if whole and problem.data.layout.cells is not None:  # separate rows share no noise
            raise _NoFormula
        self.levels: Any = None
        if varying:
            if len(modules) > 1 or not varying[0].raw_levels.requires_grad:
                raise _NoFormula
            self.levels = self.candidate.block_of(varying[0].raw_levels)
            self.features = varying[0].features(problem.data.x[problem.data.layout.rows])
        known = replace(problem, data=problem.data.replace(sources=tuple(fixed)))
        self.known = known.system(())
        self.candidate.centre()
        for block in self.blocks:
            block.move(np.zeros(block.count))
        system = self._system()
        residual, mean = problem.residual(system), problem.mean
        self.mean = next((b for b in self.blocks if b.raw is mean.raw_constant), None)
        self.residual = residual.detach() if mean.function is None else residual
        if any(tensor.requires_grad for tensor in (*system.tensors, self.residual)):
            raise _NoFormula
        if isinstance(self.mean, Free):
            units = torch.eye(self.mean.count).to(self.like).view(-1, *self.mean.raw.shape)
            units = unpack(units).view(len(units), -1).T * self._tensor(self.mean.unit)
            self.shifts = units.expand(system.grid[1], -1).to(residual.dtype)
            self.constant = self.mean.value

    def _tensor(self, array: Array) -> Tensor:
        dtype = self.like.dtype.to_complex() if array.dtype.kind == "c" else self.like.dtype
        return torch.from_numpy(array).to(self.like.device, dtype)

    def _system(self) -> System:
        values = {key: self._tensor(block.value) for key, block in self.positives.items()}
        terms, noise = [], self.known.noise
        self.slopes: list[list[Slope]] = []
        for term in self.terms:
            kernel, slopes = term.scalar.differentiated(values)
            block = self.covariances.get(id(term.source))
            terms.append(
                SeparableTerm(kernel, self._tensor(block.value) if block else term.coupling)
            )
            self.slopes.append(slopes)
        for block in self.noises:
            self.learned = self._tensor(block.value)
            if self.levels:
                logs = self.features @ self._tensor(self.levels.value).view(self.levels.raw.shape)
                self.scales, self.steepness = bounded_scales(logs)
                self.learned = self.scales[:, :, None] * self.scales[:, None] * self.learned
            noise = noise + self.learned
        return System(tuple(terms), noise, self.known.points, None, self.known.observed)

    def forget(self) -> None:
        vars(self).pop("inverse", None)
        self.slopes = []

    @torch.inference_mode()
    def value(self, *, tracked: bool = True) -> float:
        return self._value_of(lambda system, residual: (Inverse.of(system, self.request), residual))

    def _value_of(self, factor: Callable[[System, Tensor], tuple[Inverse, Tensor]]) -> float:
        self.forget()
        system, residual = self._system(), self.residual
        if isinstance(self.mean, Free):
            change = self._tensor((self.constant - self.mean.value) / self.mean.unit)
            residual = residual + system.mask(mm(self.shifts, change[:, None]))
        self.inverse, residual = factor(system, residual)
        factorization = self.inverse.factorization
        self.rhs, self.solution = residual, factorization.solve(residual)
        quadratic = torch.vdot(residual.flatten(), self.solution.flatten()).item().real
        total = quadratic + factorization.logdet.item()
        return gaussian_density(total, self.inverse.system.size, residual.is_complex())

    @torch.inference_mode()
    def gradient(self) -> Array:
        factorization, gradient = self.inverse.factorization, np.zeros(self.size)
        *of_terms, of_noise = factorization.density_gradient(
            self.rhs, self.solution, self.like.new_ones(1), 1.0
        )
        for i, (term, slopes) in enumerate(zip(self.terms, self.slopes, strict=True)):
            for slope in slopes:
                positive = self.positives[slope.source]
                pull = host(slope.pull(of_terms[2 * i]))
                pull = pull.sum() if positive.count == 1 else pull
                gradient[self.spans[id(positive)]] += positive.share * pull
            if block := self.covariances.get(id(term.source)):
                gradient[self.spans[id(block)]] += block.from_value(host(of_terms[2 * i + 1]))
        if self.levels:
            each = (of_noise.conj() * self.learned).real.sum(-1).sum_to_size(self.scales.shape)
            gradient[self.spans[id(self.levels)]] = host(
                self.features.T @ (each * self.steepness)
            ).ravel()
            of_noise = self.scales[:, :, None] * self.scales[:, None] * of_noise
        for block in self.noises:
            gradient[self.spans[id(block)]] += block.from_value(host(of_noise).sum(0))
        if self.mean is not None:
            pull = self.solution.sum((0, 2)).conj() @ self.shifts
            gradient[self.spans[id(self.mean)]] = -2 * host(pull).real
        gradient *= -1 if self.rhs.is_complex() else -0.5
        return gradient

    @torch.inference_mode()
    def information(
        self, places: list[slice], move: Callable[[Array], None]
    ) -> tuple[Array, Array]:
        system, solution = self.inverse.system, self.solution
        spread, self.freedom = system.spread(solution)[..., 0], freedom_of(system, solution)
        place = {id(block): span for block, span in zip(self.blocks, places, strict=True)}
        columns, shares = (
            solution.new_zeros(*system.grid, places[-1].stop),
            np.ones(places[-1].stop),
        )
        pulls = {id(block): np.zeros(block.count) for block in self.blocks if not block.whole}

        def mixed(block: LearnedCovariance, left: Tensor, right: Tensor) -> Tensor:
            """Each tangent of the matrix times the rows of `right`, which is K `left`."""
            if not block.whole:
                pulls[id(block)] += block.from_value(host(mm(left.T, right.conj())))
            tangents = block.tangents() if block.whole else 2 * block.value[..., None]
            flat = self._tensor(tangents.swapaxes(0, 1).reshape(right.shape[1], -1))
            return mm(right, flat).view(*right.shape, -1)

        for term, own, slopes in zip(self.terms, system.separable_terms, self.slopes, strict=True):
            coupled = mm(spread, own.coupling.T)
            for slope in slopes:
                positive = self.positives[slope.source]
                if positive.whole:
                    shares[place[id(positive)]] = positive.share
                slope = slope if positive.whole and positive.count > 1 else slope.tied()
                columns[..., place[id(positive)]].add_(slope.push(coupled))
            if block := self.covariances.get(id(term.source)):
                columns[..., place[id(block)]].add_(mixed(block, spread, mm(own.kernel, spread)))
        columns = system.observe(columns)
        for block in self.noises:
            scaled = self.scales * solution[..., 0] if self.levels else solution[..., 0]
            part = mixed(block, scaled, scaled)
            part = self.scales[..., None] * part if self.levels else part
            columns[..., place[id(block)]].add_(system.mask(part))
        if self.levels and self.levels.whole:  # a level scales a row and a column of the noise
            each = self.learned * solution.mT + mm(self.learned, solution)[..., 0].diag_embed()
            each = each.sum_to_size(*system.shape, self.scales.shape[1])[:, :, None] / 2
            each = each * self.steepness[:, None, None]
            part = (each * self.features[:, None, :, None]).flatten(2)
            columns[..., place[id(self.levels)]].add_(system.mask(part))
        if self.mean is not None and self.mean.whole:
            columns[..., place[id(self.mean)]].add_(system.mask(self.shifts), alpha=2**0.5)
        matrix = information_of(columns, self.inverse, self.rhs.is_complex())
        return matrix * np.outer(shares, shares), self._guesses(
            [pulls.get(id(b)) for b in self.blocks]
        )


class SiteFormula(Formula):
    """The same under Gaussian sites, which are settled anew at each value."""

    @torch.no_grad()
    def value(self, *, tracked: bool = True) -> float:
        solver, data = self.candidate.solver, self.candidate.problem.data
        assert isinstance(solver, Propagation)
        for block in self._likelihood_blocks:
            block.write()
        value = self._value_of(lambda system, residual: solver.settled(data, system, residual)[1:])
        assert solver.last is not None
        with torch.set_grad_enabled(tracked):
            self._value = solver.last.correction()
        return value + self._value.item()

    def gradient(self) -> Array:
        assert self._value is not None
        return super().gradient() + (
            self.gradient_of(self._value) if self._likelihood_blocks else 0
        )

    def information(
        self, places: list[slice], move: Callable[[Array], None]
    ) -> tuple[Array, Array]:
        matrix, guesses = super().information(places, move)
        return matrix + self._of_likelihoods(places, move), guesses
