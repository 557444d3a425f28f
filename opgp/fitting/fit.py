"""`opgp.fit`."""

from typing import Literal

import torch
from gpytorch.kernels import Kernel, MaternKernel
from tqdm import tqdm

from .._utils.arrays import ArrayLike, first_index
from .._utils.guards import guarded
from .._utils.modules import independent_copy
from ..data.limits import MAX_COLUMNS, require_at_most, require_magnitude, require_variation
from ..data.observations import NoiseSource, Observations, observations_of
from ..data.schema import Schema
from ..kernels import (
    Covariance,
    OperatorKernel,
    Radial,
    Separable,
    TensorProduct,
    as_operator_kernel,
    distances,
    profiles,
)
from ..kernels.base import Scaling
from ..kernels.categorical import with_categories
from ..kernels.means import Mean, MeanLike, as_mean
from ..kernels.radial.bags import looks_like_bags
from ..kernels.stock import is_scalar
from ..models.exact import ExactModel
from ..models.likelihood import GaussianNoise, require_correlatable
from ..models.linear import named_mean
from ..models.moments import Moments
from ..models.transforms import log_of
from ..solvers import Solver
from ..solvers.exact import exactly
from .default import choose_kernel
from .search import Comparison, only
from .training import Training, start_mean


@guarded
@torch.inference_mode(False)
def fit(
    x: ArrayLike | Observations,
    y: ArrayLike | None = None,
    *,
    task: str | None = None,
    kernel: Kernel | None = None,
    mean: MeanLike | Literal["linear"] = None,
    noise: ArrayLike | None = None,
    directions: ArrayLike | None = None,
    excess_noise: bool = True,
    transform: Literal["log"] | None = None,
    solver: Solver | None = None,
    dtype: torch.dtype = torch.float64,
    max_steps: int = 1000,
) -> ExactModel:
    """Learns a multi-output Gaussian process. The same data give the same model.

    Args:
        x: points, (n,) or (n, p); curves or measures, for a kernel on those; or an
            `Observations` in place of x, y, noise and directions.
        y: (n, d) or (n,), real or complex. NaN means not observed. x and y may be DataFrames or
            Series, of pandas or polars. Times among the inputs count in days. Inputs of a
            categorical or enum type are unordered levels.
        task: for a long table, the column of x that says which output each row of y holds.
        kernel: a copy is trained, starting from any value that was set and from the data for the
            rest. A scalar kernel gets a learned coupling. By default a few are compared.
        mean: a constant, function or module; a module is copied and trained. By default a
            learned constant, if the kernel's `output_scaling` allows centring, and otherwise zero.
            "linear" integrates out an intercept and slopes, which `model.coefficients` reports.
        noise: known variances, in the units of y.
        directions: see `Observations`.
        excess_noise: whether to learn a noise covariance on top of the known noise.
        transform: "log" models log y; `kernel` and `mean` then describe log y too.
        solver: None for the cheapest exact one.
        dtype: the precision of the computation.
        max_steps: the most densities with gradients spent on one candidate.

    Returns:
        The trained `ExactModel`, in eval mode. Its `search` says what was compared.

    Raises:
        ValueError: if the shapes disagree, x is not finite, an output is never observed, the data
            are past a limit, values that are to be interpolated contradict one another, the
            inducing points are too few, or the kernel cannot take a categorical column.
        TypeError: if y is not numeric, or x holds plain text.
        MemoryError: if the solver cannot fit in memory. The message names others that would.

    Examples:
        >>> import numpy as np, opgp
        >>> x = np.linspace(0, 6, 30)
        >>> y = np.column_stack([np.sin(x), np.cos(x)]) + 0.01 * np.cos(1000 * x)[:, None]
        >>> opgp.fit(x, y).predict([1.0]).mean.numpy().round(1)
        array([[0.8, 0.5]])
    """
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype}.")
    if transform not in (None, "log"):
        raise ValueError(f'transform must be None or "log", not {transform!r}.')
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
    schema = Schema.of(x, y, task)
    index = schema.labels(y if schema.inputs is None else x).rows
    if not isinstance(x, Observations):
        x, y, noise, directions = schema.arrays(x, y, noise, directions)
    if kernel is None and looks_like_bags(x):
        kernel = Radial(distances.MeanEmbedding(), profiles.Matern())
    given = observations_of(x, y, kernel, noise=noise, directions=directions)
    if not len(given):
        raise ValueError("Nothing is observed: x and y have no rows.")
    if kernel is None or not as_operator_kernel(kernel).ragged:
        remedy = "Reduce them first, as to their leading principal components."
        require_at_most(given.x.shape[1], MAX_COLUMNS, "columns of x in a fit", remedy)
    if kernel is None or is_scalar(kernel, given.x):
        require_correlatable(max(given.output_shape, default=1))
    for name, values in {"x": given.x, "y": given.values}.items():
        require_variation(values, name, dtype)
        require_magnitude(values, name, dtype)
    data = given.convert(lambda tensor: tensor.detach().to(dtype, copy=True))
    like, is_complex = data.x, data.dtype.is_complex
    data.sources = tuple(
        NoiseSource(independent_copy(m).to(like), rows) for m, rows in data.sources
    )
    modelled = log_of(data) if transform else data

    if kernel is None and len(data.output_shape) > 1:
        kernel = MaternKernel(2.5, ard_num_dims=like.shape[1])
    if kernel is not None:
        as_operator_kernel(kernel)
        kernel = with_categories(independent_copy(kernel), schema.categorical)
        if is_scalar(kernel, like):
            factors = [Covariance(d, complex=is_complex) for d in data.output_shape or (1,)]
            kernel = Separable(kernel, TensorProduct(*factors) if factors[1:] else factors[0])
        kernel, is_complex = operator_kernel(kernel, data)
    scaling: Scaling = "each" if kernel is None else kernel.output_scaling
    moments = Moments.of(modelled, scaling if mean is None else "each")
    if scaling == "each" and (unseen := moments.counts == 0).any():
        named = schema.outputs if len(schema.outputs or ()) == data.d else None
        which = repr(named[int(unseen.nonzero()[0])]) if named else first_index(unseen)
        raise ValueError(
            f"Output {which} of y is never observed, so nothing can be learned "
            "about it. Drop that column, or give a kernel with a fixed coupling."
        )
    if mean is None:
        centre = moments.centre.to(dtype.to_complex()) if is_complex else moments.centre
        prior_mean = Mean(
            centre[0] if scaling == "shared" else centre, learned=scaling not in ("value", "none")
        )
    else:
        prior_mean = independent_copy(as_mean(named_mean(mean, modelled, kernel))).to(like)
        start_mean(prior_mean, moments.centre)
        moments = Moments.of(modelled, mean=prior_mean)

    with tqdm(desc="opgp.fit", unit=" steps", delay=1, leave=False, disable=None) as bar:
        training = Training(
            modelled,
            moments,
            prior_mean,
            excess_noise,
            is_complex,
            solver,
            max_steps,
            bar.update,
            data if transform and data.has_known_noise else None,
        )
        found = Comparison(training)
        choose_kernel(found) if kernel is None else only(kernel, found)
        trained, search = found.finish()
    search.warn()

    data = data.replace(sources=trained.noisy(data).sources[: len(data.sources)])
    model = ExactModel(
        data,
        trained.kernel,
        mean=trained.mean,
        likelihood=GaussianNoise(trained.noise),
        transform=transform,
        solver=training.solver,
        levels=training.levels,
    )
    if not (excess_noise or data.sources or data.has_known_noise):
        with torch.no_grad():  # interpolation was asked for
            exactly(model.process.conditioning(), "Interpolation").require_range()
    model.schema, model.index = schema, index
    model.mark_fitted(search, [source.module for source in given.sources])
    return model


def operator_kernel(kernel: Kernel, data: Observations) -> tuple[OperatorKernel, bool]:
    """It on the data's device, checked against them; and whether the model is complex."""
    result = as_operator_kernel(kernel).to(data.x)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a kernel may draw weights when first called
        space = result.output_space(data.x)
    if space.d != data.d:
        raise ValueError(f"kernel has {space.d} outputs, but the data have {data.d}.")
    return result, data.dtype.is_complex or space.complex
