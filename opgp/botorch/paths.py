"""Draws as functions, for Thompson sampling and for entropy search."""

from collections.abc import Callable
from functools import partial

import torch
from botorch.sampling.pathwise import SamplePath, draw_kernel_feature_paths, gaussian_update
from torch import Tensor

from .._utils.guards import guarded
from ..linalg.matrices import half_solve, white_noise
from ..linalg.terms import total
from ..models.average import centred
from ..process.process import GaussianProcess
from .fantasies import between, joined
from .model import Model

Draws = Callable[[Tensor], Tensor]

_FEATURES = 2048  # sines and cosines together, as BoTorch counts them
_ANCHORS = 256, 1024
_TRIAL = 512  # paths and points, on which anchors are tried
_KEPT = 0.85  # the least share of the posterior variance that anchored paths may have


def draw_paths(
    model: Model, *, sample_shape: torch.Size, prior_sampler: Callable, update_strategy: Callable
) -> "ModelPaths":
    """What `draw_matheron_paths` does for this model.

    Raises:
        ValueError: if either function is not BoTorch's default, though `prior_sampler` may have
            `num_features` bound; or if no approximation serves the kernel.
    """
    options = dict(prior_sampler.keywords) if isinstance(prior_sampler, partial) else {}
    features = options.pop("num_features", _FEATURES)
    default = getattr(prior_sampler, "func", prior_sampler) is draw_kernel_feature_paths
    if options or not default or update_strategy is not gaussian_update:
        raise ValueError(
            "opgp draws its own paths. Of prior_sampler and update_strategy it takes only "
            "prior_sampler=partial(draw_kernel_feature_paths, num_features=...)."
        )
    model, count = model._copy(), sample_shape.numel()
    frequencies = -(features // 2 // -len(model.processes))  # the processes share them
    each = [_draws(process, count, frequencies) for process in model.processes]
    return ModelPaths(model, _blended(model, each, count) if each[1:] else each[0], sample_shape)


def _draws(process: GaussianProcess, count: int, frequencies: int) -> Draws:
    try:
        return process.sample_paths(count, features=frequencies)
    except ValueError:
        if frequencies < 1 or not count:
            raise
        return process.sample_paths(count, anchors=_anchors(process))


def _blended(model: Model, each: list[Draws], count: int) -> Draws:
    """Draws of the Gaussian process with the mean and the covariance of the average."""
    shifts = white_noise(len(each), count, like=model.weights, generator=None)

    def draws(x: Tensor) -> Tensor:
        means = model._latents(x)[1]
        mean, apart = centred(model.weights, means)
        within = total(
            scale * (draw(x).reshape(count, *mean.shape) - own)
            for scale, draw, own in zip(model.weights.sqrt(), each, means, strict=True)
        )
        return mean + within + (apart @ shifts).movedim(-1, 0)

    return draws


@torch.no_grad()
def _anchors(process: GaussianProcess) -> Tensor:
    """Points that fill a box around the data so well that paths keep their variance within it."""
    given = process.conditioning()
    assert given is not None
    x = given.problem.x
    low, high = x.aminmax(dim=0)
    unit = torch.quasirandom.SobolEngine(x.shape[1], scramble=True, seed=0)
    spread = unit.draw(_ANCHORS[-1] + _TRIAL, dtype=torch.float64).to(x)
    points = low + (high - low) * (1.5 * spread - 0.25)
    trial, generator = points[-_TRIAL:], torch.Generator().manual_seed(0)
    wanted = process.predict(trial).variance.reshape(_TRIAL, -1)
    for count in _ANCHORS:
        paths = process.sample_paths(_TRIAL, anchors=points[:count], generator=generator)
        kept = (paths(trial).var(0).reshape(_TRIAL, -1) / wanted)[wanted > 0].mean()
        if not kept < _KEPT:
            return points[:count]
    raise ValueError(
        f"This kernel has no random features, and paths through {count} anchors keep only "
        f"{kept:.0%} of its variance. Use a Matérn or RBF kernel, or draw at a set of candidates "
        "with botorch.generation.MaxPosteriorSampling."
    )


@guarded
class ModelPaths(SamplePath):
    """Fixed draws of a model, with the axes that BoTorch gives to those of a `SingleTaskGP`.

    The batch axes of x, (..., m, p), broadcast with sample_shape + batch_shape, followed by (d,)
    if there are several outputs. The result is (..., m). The models of a batch of fantasies share
    their random numbers.
    """

    def __init__(self, model: Model, draws: Draws, sample_shape: torch.Size) -> None:
        super().__init__()
        self.__dict__["_model"] = model  # no submodule, so it keeps the precision of the draws
        self._draws = draws
        padding = (1,) * len(model.batch_shape)
        self._numbers = torch.arange(sample_shape.numel()).view(*sample_shape, *padding, 1)
        if (more := model.fantasies) is not None:
            with torch.no_grad():  # Matheron's rule corrects each path for the fantasies
                self._root = model._fantasy_root(model._law(more.x)[1])
                seen = self._before_fantasies(more.x).flatten(-2)[..., more.cells, None]
                shape = *self._numbers.shape[:-1], len(more.cells), 1
                noise = white_noise(*shape, like=seen, generator=None)
                residual = more.y - seen - model._root(more.noise, more.cells) @ noise
                self._surprise = half_solve(self._root, residual)

    def _before_fantasies(self, x: Tensor) -> Tensor:
        """All outputs of the process, (..., m, d). Each path sees the points of its own batch."""
        values = self._draws(x.flatten(end_dim=-2))
        values = values.reshape(*values.shape[:2], len(self._model.variances))
        rows = torch.arange(values.shape[1], device=values.device).view(x.shape[:-1])
        return values[self._numbers.to(values.device), rows]

    def _values(self, x: Tensor) -> Tensor:
        """The model's outputs, (..., m, d)."""
        model, more = self._model, self._model.fantasies
        values = self._before_fantasies(x)[..., model._outputs]
        if more is not None:  # the points are taken singly, as their covariance is not needed
            joint = model._law(joined(more.x.detach().unsqueeze(-3), x.unsqueeze(-2)))[1]
            link = half_solve(self._root.unsqueeze(-3), between(joint, more.cells, model._cells(1)))
            values = values + (link.mT @ self._surprise.unsqueeze(-3))[..., 0]
        return values.exp() if model.log else values

    def forward(self, x: Tensor) -> Tensor:
        points, d = x.to(self._model.noise), self._model.num_outputs
        if d == 1:
            values = self._values(points)[..., 0]
        elif x.ndim == 2 or x.shape[-3] == 1:
            values = self._values(points if x.ndim == 2 else points.squeeze(-3)).mT
        else:
            each = zip(range(d), points.unbind(-3), strict=True)
            values = torch.stack([self._values(own)[..., i] for i, own in each], -2)
        return values.to(x)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """The model is no ensemble, so this changes nothing."""
