"""Coordinates in which the objective has curvature near 1, so that L-BFGS needs few steps.

For one separable term, in the basis where B = diag(μ) and Σ = diag(ν), the Fisher information of
a relative change in B_jk is Σ_i a_ij a_ik, where a_ij = λ_i μ_j / (λ_i μ_j + ν_j) is the share of
signal in eigendirection i of K; for Σ_jk, put 1 - a. Any other model is treated as if it were the
nearest such term, and K is judged from a few points. A poor guess costs steps, never accuracy.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.arrays import deviations, pack, some, unpack
from ..linalg.matrices import half_solve, identity, mm, semidefinite_root, sum_rows
from ..linalg.terms import SeparableTerm, TensorTerm, flatten, total
from .bounds import Positive
from .parameters import LearnedCovariance, Parameters

_SEPARATE = 128
"""Of the entries of one parameter, at most, that are whitened one by one. Each takes a Gram matrix,
so of more only the common shift is, and the rest have the curvature of their prior."""


class _Chart(NamedTuple):
    """A raw parameter is `place(scale * u)`, at u = 0 as it is now, for |scale * u| <= reach."""

    place: Callable[[Tensor], Tensor]
    scale: Tensor
    reach: Tensor


class Coordinates:
    """Maps a vector u, within `limit` of zero, to values of all raw parameters."""

    @torch.no_grad()
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, nearest = parameters, _NearestSeparable(parameters)
        self.logs = [positive.log() for positive in parameters.positives]
        self.sizes = [log.numel() for log in self.logs]
        self.mixing, self.carry = nearest.whiten(parameters.positives)
        # Each logarithm's place among the directions that were whitened, and its share of that.
        groups = [1 if size > _SEPARATE else size for size in self.sizes]
        members = [
            size // count
            for size, count in zip(self.sizes, groups, strict=True)
            for _ in range(count)
        ]
        counts = torch.tensor(members, dtype=torch.long, device=self.carry.device)
        self.group, self.share = torch.repeat_interleave(counts), counts.to(self.carry).rsqrt()
        self.charts = [_coupling_chart(coupling, nearest) for coupling in parameters.couplings]
        self.charts += [_free_chart(raw, parameters, nearest) for raw in parameters.free]
        nothing = self.carry[:0]
        self.scale = torch.cat([nothing, *(chart.scale.flatten() for chart in self.charts)])
        reach = torch.cat([nothing, *(chart.reach.flatten() for chart in self.charts)])
        self.movable = self.scale > 0
        widest = self.mixing.square().sum(0).sqrt().where(counts == 1, 1)[self.group]
        self.limit = torch.cat([3 / widest, (reach / self.scale)[self.movable]])

    def __call__(self, u: Tensor) -> list[Tensor]:
        count = len(self.group)
        common = sum_rows(u[:count], self.group, len(self.share)) * self.share
        change = self.mixing @ common
        changes = (u[:count] + ((change - common) * self.share)[self.group]).split(self.sizes)
        values = [
            positive.raw_from(log + part.view(log.shape))
            for positive, log, part in zip(
                self.parameters.positives, self.logs, changes, strict=True
            )
        ]
        step = torch.zeros_like(self.scale).masked_scatter(self.movable, u[count:]) * self.scale
        steps = step.split([chart.scale.numel() for chart in self.charts])
        values += [c.place(s.view(c.scale.shape)) for c, s in zip(self.charts, steps, strict=True)]
        # A longer lengthscale wants a larger amplitude; moving both follows that ridge.
        gain = (self.carry @ change / 2).exp()
        for i, coupling in enumerate(self.parameters.couplings, len(self.logs)):
            values[i] = values[i] if coupling.is_noise else values[i] * gain
        return values


class _NearestSeparable:
    """The nearest model K ⊗ signal + I ⊗ noise, with K of unit diagonal at a few points."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, model = parameters, parameters.model
        x = model.prior.problem(model.data).x
        terms = model.prior.kernel.terms(x[:1], x[:1])
        count = min(len(x), max(100, min(len(x) // 4, 500)))
        self.dense = not all(isinstance(term, SeparableTerm | TensorTerm) for term in terms)
        count = min(count, max(600 // model.data.d, 2)) if self.dense else count
        self.x = some(x, count)
        self.weight = parameters.rows / count  # rows of data for each point here
        self.signal = total(term.dense()[0, :, 0] for term in terms)
        learned = [c.module.matrix for c in parameters.couplings if c.is_noise]
        if not learned and model.likelihood.covariance is not None:
            learned = [model.likelihood.covariance.matrix]
        self.noise = total(learned or [torch.diag(0.01 * parameters.variances)])
        if (known := model.data.noise) is not None and model.data.directions is None:
            self.noise = self.noise + known.median(0).values.diag()
        self.kernel = self._scalar_kernel()
        self.level = self.kernel.diagonal().real.mean()
        spectrum, self.vectors = torch.linalg.eigh(self.kernel / self.level)
        self.spectrum = spectrum.clamp_min(1e-12)
        self.signal_shares = self.shares(self.signal, self.noise, is_noise=False)[1]
        self.informative = self.weight * self.signal_shares.square().sum().item()

    def _scalar_kernel(self) -> Tensor:
        kernel = 1e-12 * identity(len(self.x), self.x)
        for term in self.parameters.model.prior.kernel.terms(self.x, self.x):
            if isinstance(term, SeparableTerm | TensorTerm):
                unit = replace(term, kernel=kernel.new_ones(1, 1))
                kernel = (
                    kernel + (unit.diagonal().real / self.parameters.variances).mean() * term.kernel
                )
            else:
                alike = term.dense().diagonal(dim1=1, dim2=3)
                kernel = kernel + (alike / self.parameters.variances).mean(-1)
        return kernel

    def _whole_kernel(self) -> Tensor:
        terms = self.parameters.model.prior.kernel.terms(self.x, self.x)
        scales = self.parameters.variances.rsqrt().repeat(len(self.x))
        return flatten(total(term.dense() for term in terms)) * scales[:, None] * scales

    def shares(self, own: Tensor, rest: Tensor, *, is_noise: bool) -> tuple[Tensor, Tensor]:
        """A root of `own` with independent columns, strongest first, and their a_ij."""
        root = semidefinite_root(own)
        whiten = semidefinite_root(rest + torch.diag(1e-9 * deviations(rest + own).square()))
        _, singular, rotation = torch.linalg.svd(half_solve(whiten, root))
        ratios = singular.square() * self.spectrum[:, None] ** (-1 if is_noise else 1)
        return mm(root, rotation.mH), ratios / (1 + ratios)

    def whiten(self, positives: list[Positive]) -> tuple[Tensor, Tensor]:
        """F^-½ for the logarithms of `positives`, and the change of amplitude that each wants.

        F_ab = ½ Σ_j tr(P_j ∂_a K P_j ∂_b K) μ_j², with ∂K from finite differences.
        """
        evaluate, kernel, level = self._scalar_kernel, self.kernel, self.level
        spectrum, vectors = self.spectrum, self.vectors
        gains = self.signal_shares / spectrum[:, None]
        if self.dense and positives:  # the outputs are no copies of one another
            evaluate, kernel, level = self._whole_kernel, self._whole_kernel(), level / level
            spectrum, vectors = torch.linalg.eigh(kernel)
            noise = (self.noise.diagonal().real / self.parameters.variances).mean()
            gains = 1 / (spectrum.clamp_min(0) + noise + 1e-9)[:, None]
        weights = (self.weight / 2 * gains @ gains.T).sqrt()
        slopes, step = [torch.diag(spectrum)], torch.finfo(self.x.dtype).eps ** 0.4
        for positive in positives:
            before, log = positive.raw.clone(), positive.log()
            size = log.numel()
            units = identity(size, log) if size <= _SEPARATE else log.new_ones(1, size) / size**0.5
            for unit in units:
                positive.raw.copy_(positive.raw_from(log + step * unit.view(log.shape)))
                slope = (evaluate() - kernel) / (step * level)
                slopes.append(mm(mm(vectors.mH, slope), vectors))
            positive.raw.copy_(before)
        flat = (torch.stack(slopes) * weights).flatten(1)
        fisher = (flat @ flat.mH).real
        carry = -fisher[0, 1:] / (fisher[0, 0] + 1)
        if all(coupling.is_noise for coupling in self.parameters.couplings):
            carry = torch.zeros_like(carry)
        rest = fisher[1:, 1:] + torch.outer(carry, fisher[0, 1:])
        # A parameter that this model cannot see is given an average share of the information.
        unseen = (fisher.diagonal()[1:] == 0) * self.informative / max(len(rest), 1)
        values, vectors = torch.linalg.eigh(rest + torch.diag(unseen))
        return (vectors * (values.abs() + 1).rsqrt()) @ vectors.T, carry


def _free_chart(raw: Tensor, parameters: Parameters, nearest: _NearestSeparable) -> _Chart:
    start, mean = raw.clone(), parameters.model.mean
    if raw is mean.raw_constant:  # it is known about as well as the average of the data
        overlap = nearest.kernel.mean().abs() / nearest.level
        covariance = overlap * nearest.signal + nearest.noise / parameters.rows
        root = semidefinite_root(covariance if raw.shape[-1] == 2 else covariance.real)

        def place(step: Tensor) -> Tensor:
            if raw.ndim == 1:
                return start + step * root.diagonal().real.mean()
            return start + pack(mm(root, unpack(step)[:, None])[:, 0])

        return _Chart(place, torch.full_like(raw, 0.7), torch.full_like(raw, 100.0))
    size = raw.abs().mean().clamp_min(1)
    if any(raw is weight for weight in mean.parameters()):
        size = parameters.variances.mean().sqrt()
    size = size.expand(raw.shape)
    return _Chart(start.add, size / (1 + nearest.informative) ** 0.5, 10 * size)


def _coupling_chart(coupling: LearnedCovariance, nearest: _NearestSeparable) -> _Chart:
    module, raw = coupling.module, coupling.module.raw_factor.clone()
    matrix = module.matrix
    rest = nearest.signal if coupling.is_noise else nearest.noise
    if rest.shape != matrix.shape:  # a congruence stands between them
        rest = 0.1 * matrix
    root, shares = nearest.shares(
        matrix, rest if module.complex else rest.real, is_noise=coupling.is_noise
    )
    information = nearest.weight * shares.T @ shares
    if coupling.centre is not None:
        information = information + coupling.shrinkage(nearest.parameters.rows) * (
            not nearest.parameters.hold_correlations
        )
    if module.diagonal or nearest.parameters.hold_correlations:
        scale = (1 + 2 * information.diagonal().mean()).rsqrt().expand(module.d, 1, 1)
        return _Chart(lambda step: raw * step.exp(), scale, torch.full_like(scale, 2.0))
    if module.rank < module.d:
        scale = torch.full_like(raw, (1 + information.max().item()) ** -0.5)
        size = raw.square().mean().sqrt()
        return _Chart(raw.add, scale * size, torch.full_like(raw, 3.0) * size)

    # The factor becomes root · (I + X), X lower triangular, with the exponential on its diagonal.
    root = root / module.scale[:, None]
    unit = identity(module.d, information)
    scale = ((1 + unit) * information + 0.05 + unit).rsqrt()
    scale = torch.stack([scale.tril(), scale.tril(-1)][: raw.shape[-1]], -1)

    def place(step: Tensor) -> Tensor:
        change = unpack(step)
        return pack(mm(root, change.tril(-1) + torch.diag(change.diagonal().real.exp())))

    return _Chart(place, scale, (20 - 18 * unit)[..., None].expand(scale.shape))
