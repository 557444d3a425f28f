"""Starts for means and slopes that hold however far the inputs lie from the origin."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from gpytorch import means
from gpytorch.kernels import LinearKernel, ProductKernel
from torch import Tensor

from .._utils.arrays import spread
from ..data.observations import Observations
from ..kernels import Modulated, OperatorKernel, Warped
from ..kernels.means import Mean
from ..kernels.start import assign, is_untouched, parts_with_points
from ..kernels.summands import named_summands
from ..likelihoods.outputs import Likelihoods
from ..linalg.matrices import sum_rows
from ..models.linear import LinearMean
from ..models.moments import Moments
from .optimiser.candidate import Candidate

_BLUR = {"identity": 0.0, "log": 0.3, "probit": 2.0}
_SLOPES = 3.0  # the prior deviation of a standardised coefficient behind a link
_FAR = 3  # spreads, between the origin and the centre of a column


def as_table(data: Observations) -> Tensor | None:
    """The values as (n, d) with NaN for gaps, or None if they are mixtures of the outputs."""
    if data.directions is None:
        return data.values
    if data.values.shape[1] > 1 or not data.unmixed:
        return None
    return data.values.where(data.directions[:, 0] != 0, torch.nan)


def mean_for_slopes(kernel: OperatorKernel | None, data: Observations) -> LinearMean | None:
    """A linear mean in the columns of the `LinearKernel`s that are summands, if one lies far off.

    Such a kernel's lines pass through the origin. Far from there a slope and the learned constant
    can only move together, so both are integrated out.
    """
    if kernel is None or kernel.output_scaling != "each":
        return None
    if not any(isinstance(part, LinearKernel) for part in kernel.modules()):
        return None
    x, columns = data.x, set[int]()
    positions = -torch.arange(x.shape[1], device=x.device)[None]  # hidden codes become positive
    for summand in named_summands(kernel).values():
        if not any(isinstance(k, ProductKernel | Modulated | Warped) for k in summand.modules()):
            for part, own in parts_with_points(summand, positions):
                columns.update((-own[own <= 0]).tolist() if isinstance(part, LinearKernel) else ())
    far, chosen = (x.mean(0).abs() > _FAR * spread(x)) & (x != x[0]).any(0), sorted(columns)
    # Slopes that are many for the data need the kernel's shrinkage.
    if not far[chosen].any() or len(chosen) > data.observed.sum() / data.d / 5:
        return None
    with suppress(ValueError):  # some output has too few values
        return LinearMean.of(data, chosen)
    return None


@torch.no_grad()
def start_mean(mean: Mean, data: Observations, centre: Tensor) -> None:
    """Sets GPyTorch's untouched constant means to the outputs' centre, and its trainable linear
    means, which are random as constructed, to the least-squares plane."""
    function = mean.function
    parts = list(function.base_means) if isinstance(function, means.MultitaskMean) else [function]

    def shared(values: Tensor) -> Tensor:
        """From a column for each output to a row for each part."""
        values = values.real.movedim(-1, 0)
        return values if len(parts) == len(values) else values.mean(0).expand(len(parts), -1)

    for part, value in zip(parts, shared(centre[None]), strict=True):
        if isinstance(part, means.ConstantMean) and is_untouched(part.raw_constant):
            if part.constraint_for_parameter_name("raw_constant") is None:
                part.constant = value[0]
            else:
                assign(part, "raw_constant", value[0])
    if planes := list(_planes(mean, data.x)):
        with suppress(ValueError):  # some output has too few values
            for part, values in zip(parts, shared(LinearMean.of(data)(data.x)), strict=True):
                if part in planes:
                    _set_plane(part, data.x.double(), values.double())


@torch.no_grad()
def start_behind_links(
    moments: Moments, mean: Mean, data: Observations, likelihoods: Likelihoods
) -> Moments:
    """The moments of first sites, with a size for the outputs whose values are all alike.

    Behind a link nothing has units. So a latent variance starts at no less than the sites' own, up
    to a bound, and a linear mean gets a prior that separable labels cannot drive off for ever.
    """
    assert data.sites is not None
    seen, outputs = data.observed, data.outputs
    errors = data.values - (mean.at(data.x, data.d)).gather(1, outputs)
    sums = sum_rows(
        torch.stack([errors.square(), data.sites[..., 2]], -1)[seen], outputs[seen], data.d
    )
    scatter, blur = sums.T / moments.counts.clamp_min(1)
    most = blur.new_tensor([_BLUR[likelihoods.each[j].link] for j in likelihoods.owners])
    linked = seen.new_tensor(likelihoods.linked) & (moments.counts > 0)
    if isinstance(mean, LinearMean):
        mean.deviations = mean.deviations.masked_fill(linked, _SLOPES)
    shrink = (scatter / moments.variances).sqrt().where(linked, 1)
    covariance = moments.covariance * shrink * shrink[:, None]
    return replace(moments, covariance=covariance + blur.minimum(most).diag())


def _planes(mean: Mean, x: Tensor) -> Iterator[means.LinearMean]:
    for part in mean.modules():
        trained = all(raw.requires_grad for raw in part.parameters())
        if type(part) is means.LinearMean and trained and part.weights.shape == (x.shape[1], 1):
            yield part


def _set_plane(plane: means.LinearMean, x: Tensor, values: Tensor) -> None:
    centre, level = (x.mean(0), values.mean()) if plane.bias is not None else (0 * x[0], 0.0)
    slopes = torch.linalg.pinv((x - centre) / spread(x), atol=1e-6) @ (values - level) / spread(x)
    plane.weights.copy_(slopes[:, None])
    if plane.bias is not None:
        plane.bias.fill_(level - centre @ slopes)


def scale_planes(candidate: Candidate, x: Tensor) -> None:
    """Gives the slopes of GPyTorch's linear means the units of x, and their bias room to follow."""
    for plane in _planes(candidate.parts.mean, x):
        deviation = candidate.variances.mean().sqrt()
        candidate.block_of(plane.weights)._unit = deviation / spread(x)[:, None]
        if plane.bias is not None:
            candidate.block_of(plane.bias)._unit = deviation * (1 + (x.mean(0) / spread(x)).norm())
