"""A model in training: its modules, its parameters by kind, and the rows that it now sees."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor, nn

from ..data.observations import NoiseSource, Observations
from ..kernels import Coupling, Covariance, OperatorKernel
from ..kernels.means import Mean
from ..models.held_out import leave_one_out
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..solvers import Solver
from ..solvers.exact import exactly
from ..solvers.problem import Problem
from .blocks import Block, Correlated, Free, LearnedCovariance, Positive, Variances, host
from .bounds import Bounded, bounded, walled_log_prob


class Parts(gpytorch.Module):
    """What is trained. `sources` are the observations' own noise modules."""

    def __init__(
        self, kernel: OperatorKernel, mean: Mean, noise: Coupling | None, sources: list[nn.Module]
    ) -> None:
        super().__init__()
        self.kernel, self.mean, self.noise = kernel, mean, noise
        self.sources = nn.ModuleList(sources) if sources else ()

    def start_as(self, other: "Parts") -> None:
        """Takes the values of its mean and noise."""
        pairs = zip(
            (self.mean, self.noise, *self.sources),
            (other.mean, other.noise, *other.sources),
            strict=True,
        )
        for own, theirs in pairs:
            if own is not None and theirs is not None:
                own.load_state_dict(theirs.state_dict())

    def noisy(self, data: Observations) -> Observations:
        """The observations with this model's noise."""
        pairs = zip(data.sources, self.sources, strict=True)
        sources = [source._replace(module=module) for source, module in pairs]
        return data.replace(sources=(*sources, *([NoiseSource(self.noise)] if self.noise else [])))


class Candidate:
    """Made when its parts have just been started: the weak priors are centred on those values.

    A module on which the caller registered a GPyTorch prior gets none of them.

    Attributes:
        variances: of the outputs.
        rows: how many values an output has, on average.
        priors: the caller's, as from `named_priors`.
    """

    problem: Problem
    solver: Solver
    rows: float

    def __init__(self, parts: Parts, variances: Tensor) -> None:
        self.parts, self.variances, self.priors = parts, variances, list(parts.named_priors())
        self.blocks: list[Block] = []
        signal = {*parts.kernel.modules(), *parts.mean.modules()}
        for module in parts.modules():
            for name, raw in module._parameters.items():
                if raw is not None and raw.requires_grad:
                    self.blocks.append(self._block(module, name, raw, module not in signal))

    def log_prob(self) -> Tensor:
        return self.solver.log_prob(self.problem)

    @property
    def prior(self) -> GaussianProcess:
        return GaussianProcess(
            self.parts.kernel, mean=self.parts.mean, complex=self.problem.complex
        )

    @property
    def posterior(self) -> GaussianProcess:
        return self.prior.given(self.problem.data, solver=self.solver)

    @torch.no_grad()
    def held_out(self, by: str) -> Prediction:
        """Each row or value from all the others, as `ExactModel.loo` gives it."""
        return leave_one_out(exactly(self.solver.condition(self.problem), "loo"), by)

    def _block(self, module: nn.Module, name: str, raw: Tensor, is_noise: bool) -> Block:
        own = isinstance(module, gpytorch.Module) and not module._priors
        if isinstance(module, Covariance):
            expected = host(module(raw.dtype)).diagonal().real.clip(1e-300) if own else None
            return LearnedCovariance.of(module, is_noise, expected)
        mean, constraint = self.parts.mean, getattr(module, f"{name}_constraint", None)
        if raw is mean.raw_constant:
            return Free(raw, self.variances.sqrt()[:, None] if raw.ndim > 1 else self._deviation)
        softplus = isinstance(constraint, GreaterThan) and isinstance(
            constraint._transform, nn.Softplus
        )
        floor = host(constraint.lower_bound.expand(raw.shape)).ravel() if softplus else None  # type: ignore[union-attr]
        plain = floor is not None and floor.min() >= 0 and not self.priors
        if not plain and (kept := bounded(self.parts, module, name, prior=own)) is not None:
            return kept
        if softplus:
            return Positive(raw, floor, prior=own)
        return Free(raw, self._deviation if any(raw is w for w in mean.parameters()) else None)

    @property
    def _deviation(self) -> Tensor:
        return self.variances.mean().sqrt()

    def centre(self) -> None:
        """Takes the modules' values as the origin of every block's coordinates."""
        covariances = [block for block in self.blocks if isinstance(block, LearnedCovariance)]
        for block in covariances:
            block.rows = self.rows
            block.others = [c.module for c in covariances if c.is_noise != block.is_noise]
        for each in self.blocks:
            each.centre()

    @property
    def count(self) -> int:
        """The number of degrees of freedom."""
        return sum(block.count for block in self.blocks)

    @property
    def tolerance(self) -> float:
        """A gain that is far inside the parameters' own uncertainty: 0.01 nats for each square
        root of a parameter, or 5e-5 nats for each value."""
        return max(0.01 * self.count**0.5, 5e-5 * int(self.problem.data.observed.sum()))

    def crowded(self) -> list[Correlated]:
        """The covariances that have more than one output for every three rows."""
        full = [b for b in self.blocks if isinstance(b, Correlated) and b.expected is not None]
        return [block for block in full if block.module.rank == block.module.d > self.rows / 3]

    @contextmanager
    def uncorrelated(self) -> Iterator[None]:
        """For a while the `crowded` covariances have only their variances."""
        blocks, held = self.blocks, {}
        with ExitStack() as stack:
            for block in self.crowded():
                stack.enter_context(block.module.uncorrelated())
                held[id(block)] = Variances(block.module, block.is_noise, block.expected)
            self.blocks = [held.get(id(block), block) for block in blocks]
            stack.callback(setattr, self, "blocks", blocks)
            yield

    @torch.no_grad()
    def require_support(self) -> None:
        for name, module, prior, closure, _ in self.priors:
            if not prior.support.check(closure(module)).all():
                raise ValueError(f"fit found no parameters within the support of the prior {name}.")

    def log_prior(self) -> Tensor:
        """Of the caller's priors."""
        kept = {name for b in self.blocks if isinstance(b, Bounded) for name in b.priors}
        total = self.variances.new_zeros(())
        for name, module, prior, closure, _ in self.priors:
            if name in kept:
                total = total + prior.log_prob(closure(module)).sum()
            else:
                total = total + walled_log_prob(prior, closure(module), 100 * max(self.rows, 50))
        return total
