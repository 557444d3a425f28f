"""Coordinates in which the objective has curvature near 1, so that L-BFGS needs few steps.

For one separable term, in the basis where B = diag(μ) and Σ = diag(ν), the Fisher information of
a relative change in B_jk is Σ_i a_ij a_ik, where a_ij = λ_i μ_j / (λ_i μ_j + ν_j) is the share of
signal in eigendirection i of K; for Σ_jk, put 1 - a. Any other model is treated as if it were the
nearest such term. A poor guess costs steps, never accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays import deviations, pack, unpack
from ..solvers.linalg import half_solve, identity, mm, sandwich, semidefinite_root
from ..solvers.terms import SeparableTerm, total
from .parameters import Coupling, Parameters, Positive

_PROBE = 200  # points from which the spectrum of K is judged


class Chart(NamedTuple):
    """A raw parameter is `place(scale * u)`, at u = 0 as it is now, for |scale * u| <= reach."""

    place: Callable[[Tensor], Tensor]
    scale: Tensor
    reach: Tensor


class _Picture(NamedTuple):
    spectrum: Tensor  # of K, scaled to unit diagonal, at the probe points
    weight: float  # rows of data for each probe point
    signal: Tensor  # (d, d), at a point
    noise: Tensor


@torch.no_grad()
def charts(parameters: Parameters) -> list[Chart]:
    """One for each of `parameters.raw`."""
    picture = _picture(parameters)
    _, shares = _shares(picture.signal, picture.noise, picture.spectrum, is_noise=False)
    informative = picture.weight * shares.square().sum().item()
    result = [_positive_chart(positive, informative) for positive in parameters.positives]
    result += [_coupling_chart(coupling, picture) for coupling in parameters.couplings]
    for raw in parameters.free:
        size = raw.abs().mean().clamp_min(1).expand(raw.shape)
        result.append(Chart(raw.clone().add, size / (1 + informative) ** 0.5, 10 * size))
    return result


def _picture(parameters: Parameters) -> _Picture:
    model = parameters.model
    x = model.prior.evidence(model.data).x
    x = x[torch.linspace(0, len(x) - 1, min(len(x), _PROBE), device=x.device).long()]
    terms = model.prior.kernel.terms(x, x)
    signal = total(term.select(slice(1), slice(1)).dense()[0, :, 0] for term in terms)
    scales = parameters.variances
    kernels = [
        term.kernel * (term.coupling.diagonal().real / scales).mean()
        for term in terms
        if isinstance(term, SeparableTerm)
    ]
    spectrum = torch.linalg.eigvalsh(total(kernels)).clamp_min(0) if kernels else x.new_ones(len(x))
    noise = torch.diag(
        1e-6 * scales if any(c.is_noise for c in parameters.couplings) else 0.01 * scales
    )
    noise = total([noise, *(c.module.matrix for c in parameters.couplings if c.is_noise)])
    return _Picture(
        spectrum / spectrum.mean().clamp_min(1e-300), parameters.rows / len(x), signal, noise
    )


def _shares(own: Tensor, rest: Tensor, spectrum: Tensor, is_noise: bool) -> tuple[Tensor, Tensor]:
    """A root of `own` whose columns are independent directions, strongest first, and their a_ij."""
    root = semidefinite_root(own)
    whiten = semidefinite_root(rest + torch.diag(1e-9 * deviations(rest + own).square()))
    _, singular, rotation = torch.linalg.svd(half_solve(whiten, root))
    ratios = singular.square()
    ratios = ratios / spectrum[:, None].clamp_min(1e-12) if is_noise else ratios * spectrum[:, None]
    return mm(root, rotation.mH), ratios / (1 + ratios)


def _positive_chart(positive: Positive, informative: float) -> Chart:
    log = positive.log()
    scale = torch.full_like(log, (1 + informative / log.numel()) ** -0.5)
    return Chart(lambda step: positive.raw_from(log + step), scale, torch.full_like(log, 2.0))


def _coupling_chart(coupling: Coupling, picture: _Picture) -> Chart:
    module, raw = coupling.module, coupling.module.raw_factor.clone()
    matrix = module.matrix
    rest = picture.signal if coupling.is_noise else picture.noise
    if rest.shape != matrix.shape:  # a congruence stands between them
        rest = 0.1 * matrix
    root, shares = _shares(matrix, rest, picture.spectrum, coupling.is_noise)
    information = picture.weight * shares.T @ shares
    if module.diagonal or module.rank < module.d:
        scale = torch.full_like(raw, (1 + information.max().item()) ** -0.5)
        if module.diagonal:
            return Chart(lambda step: raw * step.exp(), scale, torch.full_like(raw, 2.0))
        size = raw.square().mean().sqrt()
        return Chart(raw.add, scale * size, torch.full_like(raw, 3.0) * size)

    # The factor becomes root · (I + X), X lower triangular, with the exponential on its diagonal.
    root = root / module.scale[:, None]
    root = root if module.complex else root.real
    unit = identity(module.d, information)
    scale = ((1 + unit) * information + 0.05 + unit).rsqrt()
    scale = torch.stack([scale.tril(), scale.tril(-1)][: raw.shape[-1]], -1)

    def place(step: Tensor) -> Tensor:
        change = unpack(step)
        return pack(mm(root, change.tril(-1) + torch.diag(change.diagonal().real.exp())))

    return Chart(place, scale, (20 - 18 * unit)[..., None].expand(scale.shape))
