"""How files hold an `ExactModel`, its data and its solver."""

from operator import attrgetter
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .. import solvers
from .._utils.arrays import some
from .._utils.modules import independent_copy
from ..data.columns import Input
from ..data.observations import NoiseSource, Observations
from ..data.schema import Schema
from ..kernels import as_operator_kernel
from ..kernels.declarations import as_first_given
from ..kernels.means import Mean
from ..saving import declare
from ..saving.labels import label
from ..saving.registry import BY_CLASS
from .aside import Aside
from .average import Average, Parts
from .exact import ExactModel
from .likelihood import GaussianNoise, StockNoise
from .linear import LinearMean


def _observations(
    x: Tensor,
    y: Tensor,
    directions: Tensor | None = None,
    noise: Tensor | None = None,
    noise_covariance: Tensor | None = None,
    sources: Any = (),
    settings: Tensor | None = None,
) -> Observations:
    def build(covariance: Tensor | None) -> Observations:
        return Observations(x, y, directions=directions, noise=noise, noise_covariance=covariance)

    if noise_covariance is None:
        data = build(None)
    else:
        data = as_first_given(build, noise_covariance.squeeze(0))
        data.noise_covariance = noise_covariance.view_as(data.noise_covariance)
    if settings is not None and (settings.shape, settings.dtype) != (data.values.shape, y.dtype):
        raise ValueError("each value needs one setting")
    data.settings = settings
    data.sources = tuple(NoiseSource(*source) for source in sources)
    for module, rows in data.sources:
        if isinstance(module, Kernel):
            as_operator_kernel(module, "noise_kernel")
        if rows is not None and (rows.shape, rows.dtype) != ((len(data),), torch.bool):
            raise ValueError("a source of noise needs one truth value for each row")
    return data


def _model(
    kernel: Kernel,
    mean: Any,
    likelihood: Any,
    data: Observations,
    training: bool,
    fitted: bool,
    schema: Schema,
    transform: Any = None,
    solver: Any = None,
    levels: Tensor | None = None,
    search: Any = None,
    index: Any = None,
    aside: Aside | None = None,
    average: Average | None = None,
    sites: Tensor | None = None,
) -> ExactModel:
    """The first four arguments are in the order in which `load` takes the user's own parts."""
    if not isinstance(schema, Schema) or not isinstance(solver, solvers.Solver | None):
        raise TypeError("the schema or the solver is of another type")
    if not isinstance(aside, Aside | None) or not isinstance(average, Average | None):
        raise TypeError("what is set aside, or the average, is of another type")
    if index is not None and len(index) != len(data):
        raise ValueError("the index needs one label for each row")
    options = {"transform": transform, "solver": solver, "levels": levels, "sites": sites}
    model = ExactModel(data, kernel, mean=mean, likelihood=likelihood, **options).train(training)
    model.schema, model.search, model.index = schema, search, index
    model.set_aside(aside)
    if fitted:
        model.mark_fitted(search, [], average)
    return model


def _member(kernel: Any, mean: Any, noise: Any, sources: list[nn.Module]) -> Parts:
    if not isinstance(kernel, Kernel) or not isinstance(mean, Mean):
        raise TypeError("a member of an average needs a kernel and a mean")
    return Parts(kernel, mean, noise, sources).eval()


def _solver(model: ExactModel) -> Any:
    if model.solver is not None and type(model.solver) not in BY_CLASS:
        raise TypeError(f"solver={model.solver} is your own and cannot be saved; set model.solver.")
    return model.solver


def probe(model: ExactModel, x: Tensor | None) -> dict[str, Tensor]:
    """Values at a few points, by which `load` knows that it has rebuilt the same functions."""
    data = model.data
    noises = [module for module, _ in data.sources if isinstance(module, Kernel)]
    parts = independent_copy(nn.ModuleList([model.mean, model.kernel, *noises])).eval()
    if x is None:
        single = all(
            t.dtype.to_real() == torch.float32 for t in (data.x, data.y, *parts.parameters())
        )
        x = some(data.x[data.layout.distinct], 3).to(torch.float32 if single else torch.float64)
    mean, *kernels = parts
    if any(getattr(part, "grid_is_dynamic", False) for part in parts.modules()):
        return {"x": x, "mean": mean(x)}  # Such a kernel's values depend on the points beside them.
    terms: list[Any] = [term for k in kernels for term in as_operator_kernel(k).terms(x, x)]
    deviations = torch.as_tensor(sum(term.diagonal().real for term in terms)).sqrt()[..., None]
    weights = torch.arange(1, deviations.numel() + 1).to(x).view(deviations.shape)
    weights = (weights / deviations).where(deviations > 0, 0)  # so that no output drowns another
    values = torch.as_tensor(sum(term.matmul(weights) for term in terms))
    return {"x": x, "kernel": values, "mean": mean(x)}


declare(
    ExactModel,
    _model,
    probe=probe,
    solver=_solver,
    fitted=attrgetter("detached"),
    average=attrgetter("average"),
)
declare(Aside)
declare(Average)
declare(Parts, _member, is_copy=True, sources=lambda parts: list(parts.sources))
declare(
    Observations,
    _observations,
    y=lambda data: data.y.reshape(len(data), *data.row_shape),
    sources=lambda data: list(map(tuple, data.sources)),
)
declare(Schema, keys=lambda schema: label(schema.keys))
declare(Input)
declare(GaussianNoise, covariance=attrgetter("noise_covar"))
declare(StockNoise)
declare(LinearMean, weights=attrgetter("weights"))
for _name in solvers.__all__:
    if issubclass(_kind := getattr(solvers, _name), solvers.Solver):
        _settings = {"seed": "seed"} if _kind is solvers.Iterative else {}
        declare(_kind, name=f"opgp.solvers.{_name}", settings=_settings, generator=None)
