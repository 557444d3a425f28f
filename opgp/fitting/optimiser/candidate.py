"""A model in training: its modules, its parameters by kind, and the rows that it now sees."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor, nn

from ..._utils.modules import independent_copy
from ...kernels import Bump, Covariance
from ...kernels.own import Loadings
from ...likelihoods.outputs import Likelihoods
from ...linalg.matrices import sum_rows
from ...models.average import Parts
from ...models.held_out import leave_one_out
from ...models.moments import Moments
from ...process.prediction import Prediction
from ...process.process import GaussianProcess
from ...solvers import Solver
from ...solvers.exact import exactly
from ...solvers.problem import Problem
from ...solvers.sites import Propagation, Sites
from .blocks import (
    Array,
    Block,
    Correlated,
    Free,
    LearnedCovariance,
    Level,
    Positive,
    Standard,
    Variances,
    host,
)
from .bounds import Bounded, bounded, walled_log_prob
from .subsets import FEW


class Candidate:
    """Made when its parts have just been started: the weak priors are centred on those values.

    A module on which the caller registered a GPyTorch prior gets none of them.

    Attributes:
        variances: of the outputs.
        fewest: how many values the scarcest of them has.
        understated: the logarithms of the factors by which those fall short, if values are few.
        rows: how many values an output has, on average.
        priors: the caller's, as from `named_priors`.
    """

    problem: Problem
    solver: Solver
    rows: float

    def __init__(self, parts: Parts, moments: Moments) -> None:
        self.parts, self.priors = parts, list(parts.named_priors())
        self.variances = moments.variances
        self.fewest = moments.counts.min().item()
        self.understated = np.log1p(8 / host(moments.counts).clip(2))
        self.blocks: list[Block] = []
        signal = {*parts.kernel.modules(), *parts.mean.modules()}
        for module in parts.modules():
            for name, raw in module._parameters.items():
                if raw is not None and raw.requires_grad:
                    self.blocks.append(self._block(module, name, raw, module not in signal))

    @property
    def has_network(self) -> bool:
        """Whether a module that is not GPyTorch's has weights to train."""
        return any(weight.requires_grad for weight in weights_of(self.parts))

    @property
    def cost(self) -> float:
        """The operations of one step."""
        values = len(self.problem.data) * self.problem.data.d
        return 1e3 * values**2 if values <= FEW else self.solver.cost(self.problem)

    @property
    def overlap(self) -> Array:
        """For each output, the number of points at which another is observed too."""
        data = self.problem.data
        if (seen := data.layout.observed) is None or data.layout.directions != "none":
            return np.full(data.d, self.rows)
        if data.layout.cells is None and data.layout.points is not None:
            seen = sum_rows(seen.float(), data.layout.points, len(data.layout.distinct)) > 0
        return host((seen & (seen.sum(1, keepdim=True) > 1)).sum(0))

    @property
    def sites(self) -> Sites | None:
        """Those of its last density, if some outputs are not Gaussian."""
        return self.solver.last if isinstance(self.solver, Propagation) else None

    def block_of(self, raw: Tensor) -> Any:
        return next(block for block in self.blocks if block.raw is raw)

    @torch.no_grad()
    def start_as(self, other: "Candidate", *, kernel: bool = False) -> None:
        """Takes the values of its mean and noise and, if the `kernel` is the same, that too with
        the centres of its priors."""
        state, own = other.parts.state_dict(), self.parts.state_dict()
        for name in own.keys() & state.keys():
            if own[name].shape == state[name].shape and (kernel or not name.startswith("kernel.")):
                own[name].copy_(state[name])
        if not kernel:
            return
        theirs = {name: other.block_of(raw) for name, raw in _trained(other.parts.kernel)}
        for name, raw in _trained(self.parts.kernel):
            settings = {"expected", "tied"} & vars(theirs[name]).keys()
            vars(self.block_of(raw)).update({key: vars(theirs[name])[key] for key in settings})

    def frozen(self) -> Parts:
        """A copy of its parts at their present values, for an average."""
        return independent_copy(self.parts).requires_grad_(False).eval()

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
        width = None if not own else 1.2 if "lengthscale" in name else 2.0
        if isinstance(module, Loadings | Bump) or raw is getattr(module, "raw_levels", None):
            return Standard(raw)
        if isinstance(module, Covariance):
            expected = host(module(raw.dtype)).diagonal().real.clip(1e-300) if own else None
            if expected is not None and module.d == len(self.variances):
                expected = expected * np.exp(self.understated)
            return LearnedCovariance.of(module, is_noise, expected)
        mean, constraint = self.parts.mean, getattr(module, f"{name}_constraint", None)
        if raw is mean.raw_constant:
            if isinstance(noise := self.parts.noise, Likelihoods) and raw.ndim > 1:
                return Level(raw, self.variances.sqrt()[:, None], np.array(noise.linked))
            return Free(raw, self.variances.sqrt()[:, None] if raw.ndim > 1 else self._deviation)
        softplus = isinstance(constraint, GreaterThan) and isinstance(
            constraint._transform, nn.Softplus
        )
        floor = host(constraint.lower_bound.expand(raw.shape)).ravel() if softplus else None  # type: ignore[union-attr]
        plain = floor is not None and floor.min() >= 0 and not self.priors
        if not plain and (kept := bounded(self.parts, module, name, width=width)) is not None:
            return kept
        if softplus:
            return Positive(raw, floor, width=width, is_variance=name == "raw_outputscale")
        return Free(raw, self._deviation if any(raw is w for w in mean.parameters()) else None)

    @property
    def _deviation(self) -> Tensor:
        return self.variances.mean().sqrt()

    def centre(self) -> None:
        """Takes the modules' values as the origin of every block's coordinates."""
        covariances = [block for block in self.blocks if isinstance(block, LearnedCovariance)]
        # An output that is seldom seen beside others may seem to follow them.
        overlap = self.overlap
        for block in covariances:
            block.rows = self.rows
            if block.module.d == len(overlap) > 1:
                share = (2 * len(overlap) / overlap.clip(1)).clip(max=1)
                block.caution = 4 * share * (overlap < self.rows / 2)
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
        """The covariances that have more than one output for every three rows, and over six."""
        most = max(self.rows / 3, 6)
        full = [b for b in self.blocks if isinstance(b, Correlated) and b.expected is not None]
        return [block for block in full if block.module.rank == block.module.d > most]

    @contextmanager
    def uncorrelated(self) -> Iterator[None]:
        """For a while the `crowded` covariances have only their variances."""
        blocks, held = self.blocks, {}
        with ExitStack() as stack:
            for block in self.crowded():
                stack.enter_context(block.module.uncorrelated())
                held[id(block)] = Variances(block.module, block.is_noise, block.expected)
                held[id(block)].floor, held[id(block)].stated = block.floor, block.stated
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


def weights_of(*modules: nn.Module | None) -> list[nn.Parameter]:
    """The parameters of the parts that are not GPyTorch's."""
    parts = (part for module in modules if module is not None for part in module.modules())
    plain = (part for part in parts if not isinstance(part, gpytorch.Module | Loadings))
    return [weight for part in plain for weight in part.parameters(recurse=False)]


def _trained(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, raw) for name, raw in module.named_parameters() if raw.requires_grad]
