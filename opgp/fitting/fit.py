"""`opgp.fit`."""

from functools import cache
from typing import Any, Literal

import torch
from gpytorch.kernels import Kernel, MaternKernel
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from .._utils.arrays import ArrayLike
from .._utils.guards import guarded
from .._utils.modules import independent_copy
from ..data.limits import MAX_COLUMNS, require_at_most, require_magnitude, require_variation
from ..data.observations import NoiseSource, Observations, observations_of
from ..data.schema import Schema
from ..kernels import (
    Radial,
    as_operator_kernel,
    distances,
    profiles,
)
from ..kernels.categorical import with_categories
from ..kernels.means import MeanLike
from ..kernels.radial.bags import looks_like_bags
from ..kernels.stock import is_scalar
from ..likelihoods.outputs import Likelihoods, by_output
from ..likelihoods.tables import with_labels
from ..models.exact import ExactModel
from ..models.likelihood import GaussianNoise, require_correlatable
from ..models.transforms import as_transform, modelled
from ..solvers import Solver
from ..solvers.choice import as_solver
from ..solvers.exact import exactly
from .stages import Request, learn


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
    likelihood: Any = None,
    average: bool = True,
    transform: Any = None,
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
            The slopes of a `LinearKernel` with a column far from zero join it, as under "linear".
            "linear" integrates out an intercept and slopes, which `model.coefficients` reports.
            Categorical columns get no slope, and are left to the kernel.
        noise: known variances, in the units of y.
        directions: see `Observations`.
        excess_noise: whether to learn a noise covariance on top of the known noise.
        likelihood: None lets the data decide whether the learned noise varies with x, and whether
            some values are gross outliers. Otherwise "gaussian" for constant noise, "varying",
            "student", "bernoulli", "poisson", "negative-binomial", "classes", or an object of
            `opgp.likelihoods`, which is copied. It is one for all outputs, a list, or a dict by
            name or, for an array, by position. Outputs that a dict leaves out are Gaussian, or
            classes if their column is categorical.
        average: whether predictions average over the plausible kernels and hyperparameters.
        transform: "log" models log y; `kernel` and `mean` then describe log y too. A list or a
            dict has one for each output.
        solver: None for the cheapest exact one.
        dtype: the precision of the computation.
        max_steps: the most densities with gradients spent on one candidate.

    Returns:
        The trained `ExactModel`, in eval mode. Its `search` says what was compared.

    Raises:
        ValueError: if the shapes disagree, x is not finite, an output is never observed, the data
            are past a limit, values that are to be interpolated contradict one another, the
            inducing points are too few, a likelihood cannot produce a value, or the
            kernel cannot take a categorical column.
        TypeError: if y is not numeric, or x holds plain text.
        NotConverged: if expectation propagation does not settle.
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
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
    schema, likelihood = with_labels(Schema.of(x, y, task), y, likelihood)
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
    like = data.x
    data.sources = tuple(
        NoiseSource(independent_copy(m).to(like), rows) for m, rows in data.sources
    )
    names = schema.outputs if len(schema.outputs or ()) == data.d else None
    wanted = by_output(likelihood, "likelihood", names, data.d)
    likelihoods, data = Likelihoods.of(wanted, data, names, noisy=excess_noise)
    varies = any(isinstance(one, str) and one == "varying" for one in wanted)
    if varies and (likelihoods or not as_solver(solver).exact):
        raise ValueError('likelihood="varying" needs an exact solver, and all outputs Gaussian.')
    transform = as_transform(transform, names, data.d)
    first = modelled(data, transform, likelihoods)  # it refuses what has no logarithm
    if kernel is None and len(data.output_shape) > 1:
        kernel = MaternKernel(2.5, ard_num_dims=like.shape[1])
    if kernel is not None:
        as_operator_kernel(kernel)
        kernel = with_categories(independent_copy(kernel), schema.categorical)
    adapts = all(one is None for one in wanted) and excess_noise and as_solver(solver).exact
    request = Request(schema, kernel, mean, transform, excess_noise, solver, max_steps, likelihoods)
    if likelihoods:
        request = request._replace(transform=None, excess_noise=True)
    with (
        tqdm(desc="opgp.fit", unit=" steps", delay=1, leave=False, disable=None) as bar,
        _numpy_threads().limit(limits=1),
    ):
        result = learn(
            first if likelihoods else data,
            request,
            bar.update,
            adapts=adapts,
            varies=varies,
            average=average,
        )
    trained, search = result.parts, result.search
    search.warn()

    data = data.replace(sources=trained.noisy(data).sources[: len(data.sources)])
    model = ExactModel(
        data,
        trained.kernel,
        mean=trained.mean,
        likelihood=GaussianNoise(trained.noise),
        transform=transform,
        solver=result.solver,
        levels=result.levels,
        sites=result.sites,
    )
    model.set_aside(result.aside)
    if not (excess_noise or likelihoods or data.sources or data.has_known_noise):
        with torch.no_grad():  # interpolation was asked for
            exactly(model.process.conditioning(), "Interpolation").require_range()
    model.schema, model.index = schema, index
    model.mark_fitted(search, [source.module for source in given.sources], result.average)
    return model


@cache
def _numpy_threads() -> ThreadpoolController:
    """NumPy's BLAS threads, which would spin on the cores that torch needs."""
    return ThreadpoolController().select(prefix="libscipy_openblas")
