"""Networks, which are stopped before they overfit.

With many weights the marginal likelihood keeps rising while predictions get worse, and it makes the
noise too small. So a network is trained ahead of the search, without some rows that judge it. The
search sees it as a fixed function. Those rows then say how wide the error bars must be, and how far
predictions should lean on a kernel without a network.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import ScaleKernel
from torch import Tensor, nn

from .._utils.devices import fixed_order
from .._utils.modules import independent_copy
from ..data.observations import Observations
from ..kernels import Covariance, Factored, Isotropic, OperatorKernel, Separable, TensorProduct
from ..kernels.means import Mean
from ..kernels.start import assign
from ..linalg.matrices import squared_modulus
from ..models.average import Average, Parts, blend
from ..models.moments import Moments
from ..process.prediction import Prediction
from ..solvers import NotConverged, NotPositiveDefinite
from .optimiser.blocks import Array, Free
from .optimiser.candidate import Candidate, weights_of
from .optimiser.objective import Objective
from .search import SEARCH_FLOPS, Comparison, Search
from .shared_kernels import SMOOTH, Columns, Menu
from .training import Training

_FEW = 16  # weights, which are always trained to convergence
_VALUES = 10  # for each weight, from which on it is trained to convergence
_BATCHES = 4  # in one step
_PATIENCE = 40  # steps
_GAIN = 0.01  # nats for each held-out value, which count as progress
_RATE = 0.05  # of a parameter's size, for each batch


class _Errors(NamedTuple):
    """Of held-out values. For each output, their number and their mean square over the predicted
    variances; and the sum of the logarithms of all those variances."""

    counts: Tensor
    ratios: Tensor
    logs: Tensor

    @classmethod
    def of(cls, law: Prediction, held: Observations) -> "_Errors":
        seen = held.observed
        squares = squared_modulus(held.values - law.mean.reshape(seen.shape))[seen]
        variances = law.variance.reshape(seen.shape)[seen].clamp_min(1e-30)
        outputs = held.outputs[seen][:, None] == torch.arange(held.d, device=seen.device)
        counts = outputs.sum(0)
        ratios = ((squares / variances)[:, None] * outputs).sum(0) / counts.clamp_min(1)
        return cls(counts, ratios, variances.log().sum())

    @property
    def score(self) -> float:
        """The log density of a value, less a constant, once error bars that are too narrow are
        widened."""
        factors = self.ratios.clamp_min(1)
        total = self.logs + (self.counts * (factors.log() + self.ratios / factors)).sum()
        return -(total / self.counts.sum().clamp_min(1)).item() / 2


@torch.no_grad()
def _law(candidate: Candidate, held: Observations) -> Prediction:
    return candidate.posterior.detach().observed(held)


def has_many_weights(data: Observations, kernel: OperatorKernel | None, mean: object) -> bool:
    """Whether these hold a network that must be stopped, and the data have rows to judge it.

    Rows with differing noise modules cannot, since a new value's noise is then not defined.
    """
    if any(source.rows is not None for source in data.sources):
        return False
    weights = weights_of(kernel, mean if isinstance(mean, nn.Module) else None)
    count = sum(weight.numel() for weight in weights if weight.requires_grad)
    return (
        count > _FEW
        and count * _VALUES > int(data.observed.sum())
        and len(data.layout.distinct) > 2
    )


@dataclass
class Network:
    """A model whose weights were trained, and are frozen until `finish`.

    Attributes:
        held: (n,), the rows that the weights were not trained on.
        trainable: for each weight, whether it was trained.
        stopped: whether progress ended within `max_steps`.
    """

    parts: Parts
    columns: Columns
    held: Tensor
    trainable: list[bool]
    steps: int
    stopped: bool

    @classmethod
    def trained(
        cls, training: Training, kernel: OperatorKernel | None, columns: Columns
    ) -> "Network":
        """A fifth of the points are held out, or up to a third of few, and 500 at most."""
        data, n = training.data, len(training.data.layout.distinct)
        held = _rows_at(data, fixed_order(n, data.x.device), min(max(n // 5, min(n // 3, 25)), 500))
        training = replace(training, data=data.take(~held))
        kernel = _plain(training, columns) if kernel is None else independent_copy(kernel)
        # Short lengthscales would suit the untrained features, and leave them no useful gradient.
        candidate = training.begin(kernel, scan=False)
        with candidate.uncorrelated():
            steps, stopped = _descend(candidate, training, data.take(held))
        weights = weights_of(candidate.parts.kernel, candidate.parts.mean)
        trainable = [weight.requires_grad for weight in weights]
        for weight in weights:
            weight.requires_grad_(False)
        return cls(candidate.parts, columns, held, trainable, steps, stopped)

    def finish(
        self, found: Comparison, search: Search, average: bool
    ) -> tuple[Search, Average | None]:
        """Gives the best candidate the error bars that the held-out rows call for, and lets its
        weights train again.

        Returns:
            The record of the search with the network's part in it; and, if `average` is set, its
            average with a kernel without a network, where that predicts those rows better.
        """
        candidate, training = found.leader.candidate, found.training
        held = training.data.take(self.held)
        others = replace(training, data=training.data.take(~self.held))
        others.use(candidate, None)
        _calibrate(candidate, held)
        members, share, steps = None, 1.0, search.steps + self.steps
        if average and (rival := self._rival(training, candidate)):
            pair = candidate, rival
            steps += training.run(rival, None).steps
            for each in pair:
                others.use(each, None)
            share = _share([_law(each, held) for each in pair], held)
            members = _average(training, pair, share) if share < 1 else None
        weights = weights_of(candidate.parts.kernel, candidate.parts.mean)
        for weight, trainable in zip(weights, self.trainable, strict=True):
            weight.requires_grad_(trainable)
        search = replace(search, steps=steps, converged=search.converged and self.stopped)
        return replace(search, held_out=len(held), network_share=share), members

    def _rival(self, training: Training, candidate: Candidate) -> Candidate | None:
        """A Matérn kernel about a constant. None if the kernel imposes a form on the outputs or
        the points, if a solver was asked for, or if it would cost far more."""
        kernel, moments = candidate.parts.kernel, Moments.of(training.data)
        learned = isinstance(kernel, Factored) and weights_of(kernel)
        free = (learned or kernel.output_scaling == "each") and kernel.reader is None
        if not (free and moments.counts.all() and training.solver is None):
            return None
        mean = Mean(moments.centre + (0j if training.complex else 0), learned=True)
        training = replace(training, moments=moments, mean=mean)
        with suppress(MemoryError):
            rival = training.begin(_plain(training, self.columns))
            if rival.cost < max(10 * candidate.cost, SEARCH_FLOPS):
                return rival
        return None


def _plain(training: Training, columns: Columns) -> OperatorKernel:
    menu = Menu(Comparison(training), columns)
    return menu.term(menu.base(SMOOTH))


def _share(laws: list[Prediction], held: Observations) -> float:
    """The weight of the first law in the blend of two that best predicts `held`."""
    shares = (tenths / 10 for tenths in range(10, 0, -1))
    return max(shares, key=lambda w: _Errors.of(blend([w, 1 - w], laws), held).score)


@torch.no_grad()
def _average(training: Training, pair: tuple[Candidate, Candidate], share: float) -> Average:
    for each in pair:
        training.use(each, None)
    members = [each.frozen() for each in pair]
    densities = [each.log_prob().item() for each in pair]
    return Average(members, [share, 1 - share], densities, int(training.data.observed.sum()))


def _rows_at(data: Observations, order: Tensor, count: int) -> Tensor:
    """A mask of all the rows at the points that are numbered below `count` in `order`."""
    rows = torch.zeros(len(data), dtype=torch.bool, device=data.x.device)
    rows[data.layout.rows_at(order < count)] = True
    return rows


def _descend(candidate: Candidate, training: Training, held: Observations) -> tuple[int, bool]:
    """Adam on small batches, whose running mean ends where it predicted `held` best.

    On all rows at once a network learns to set each row beside others of the same value. A batch
    rewards only features that hold across the data, and is solved exactly under any solver.

    Returns:
        The number of steps, and whether progress ended within `max_steps`.
    """
    data, objective, generator = training.data, Objective(candidate), np.random.default_rng(0)
    n, weights = len(data.layout.distinct), {id(w) for w in weights_of(candidate.parts)}
    u = smooth = best = first = second = objective.centre()
    scores = [_Errors.of(_law(candidate, held), held).score]  # the best so far, after each step

    stopped = True
    with np.errstate(all="ignore"), suppress(NotPositiveDefinite, NotConverged):
        for batch in range(1, _BATCHES * training.max_steps + 1):
            order = torch.as_tensor(generator.permutation(n), device=data.x.device)
            training.use(candidate, _rows_at(data, order, min(max(n // 10, 32), 256)))
            objective.value(u)
            if not np.isfinite((gradient := objective.gradient()).sum()):
                break
            first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
            direction = first / (np.sqrt(second / (1 - 0.99**batch)) + 1e-8)
            u = u - _RATE * _sizes(objective, weights) * direction
            smooth = 0.9 * smooth + 0.1 * u
            if batch % _BATCHES:
                continue
            training.on_step()
            training.use(candidate, None)
            objective.place(smooth)
            if (score := _Errors.of(_law(candidate, held), held).score) > scores[-1]:
                best = smooth
            scores.append(max(scores[-1], score))
            if len(scores) > _PATIENCE and not scores[-1] > scores[-1 - _PATIENCE] + _GAIN:
                break
        else:
            stopped = False
    objective.place(best)
    objective.density.forget()
    return len(scores) - 1, stopped


def _sizes(objective: Objective, weights: set[int]) -> Array:
    """For each coordinate 1, or for a weight the size of its layer, which so reaches any units."""
    sizes = np.ones(len(objective.reach))
    for block, span in zip(objective.blocks, objective.spans, strict=True):
        if isinstance(block, Free) and id(block.raw) in weights:
            sizes[span] = max(abs(block.value).mean(), 0.05) / block.unit
    return sizes


@torch.no_grad()
def _calibrate(candidate: Candidate, held: Observations) -> None:
    """Raises the noise while that predicts `held` better, and then the noise and the signal alike
    until the error bars of each output hold there. Few values, which also chose the
    weights, call for a margin."""
    parts, errors = candidate.parts, _Errors.of(_law(candidate, held), held)
    double = torch.full_like(errors.ratios, 2)
    while parts.noise is not None and _scale(parts.noise, double):
        louder = _Errors.of(_law(candidate, held), held)
        if not louder.score > errors.score + 1e-4:
            _scale(parts.noise, 1 / double)
            break
        errors = louder
    for _ in range(5):  # known noise, or a kernel without a size, does not follow
        factors = (errors.ratios * (1 + 8 / errors.counts.clamp_min(1))).clamp_min(1)
        if not factors.max() > 1.02:
            break
        _scale(parts, factors)
        errors = _Errors.of(_law(candidate, held), held)


def _scale(module: nn.Module, factors: Tensor) -> bool:
    """Multiplies the learned variances of the outputs by `factors`. Returns whether it has any."""
    learned = any(raw.requires_grad for raw in module.parameters(recurse=False))
    if learned and isinstance(module, Covariance):
        module.scale.mul_((factors if module.d == len(factors) else factors.mean()).sqrt())
    elif learned and isinstance(module, ScaleKernel):
        module.outputscale = module.outputscale * factors.mean()
    elif learned and isinstance(module, Isotropic):
        assign(module, "raw_variance", module.variance * factors.mean())
    else:
        scaled = (_scale(child, factors) for child in reversed(list(module.children())))
        is_product = isinstance(module, Separable | TensorProduct)
        return any(scaled if is_product else list(scaled))
    return True
