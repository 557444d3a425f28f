"""What is saved of each kind of model, and `load`."""

import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .. import solvers
from .._utils.arrays import some
from .._utils.devices import on_host
from ..data.columns import Input
from ..data.observations import NoiseSource, Observations
from ..data.schema import Schema
from ..fitting import Search, Trial
from ..linalg.terms import total
from ..quantum import StateModel
from ..quantum.model import simulated
from ..quantum.space import Space
from . import saving
from .exact import ExactModel

_SOLVERS = {
    name: kind
    for name, kind in vars(solvers).items()
    if isinstance(kind, type) and issubclass(kind, solvers.Solver)
}


def save(model: ExactModel | StateModel, path: str | os.PathLike) -> None:
    encode = saving.Encoder()
    if isinstance(model, ExactModel):
        record = {"regression": _record(model)}
    else:
        states = {name: getattr(model, name) for name in _STATE_FIELDS}
        states |= {"dims": model.space.dims, "search": _search_record(model.search)}
        record = {"regression": _record(model.regression), "states": states}
    saving.write(path, {"model": encode(record | {"probes": _probes(model)})}, encode.arrays)


_STATE_FIELDS = ("simulator", "dispersion", "scatter", "spare", "blind")


def _search_record(search: Search | None) -> dict[str, Any] | None:
    return None if search is None else vars(search) | {"trials": list(map(tuple, search.trials))}


def _search(record: dict[str, Any] | None) -> Any:
    if record is None:
        return None
    return replace(Search(**record), trials=tuple(Trial(*trial) for trial in record["trials"]))


def _record(model: ExactModel) -> dict[str, Any]:
    data, solver, schema = model.data, model.solver, asdict(model.schema)
    if solver is not None and type(solver) not in _SOLVERS.values():
        raise TypeError(f"solver={solver} is your own and cannot be saved; set model.solver.")
    return {
        "kernel": model.kernel,
        "mean": model.mean,
        "likelihood": model.likelihood,
        "sources": list(map(tuple, data.sources)),
        "data": {
            name: getattr(data, name)
            for name in ("x", "y", "directions", "noise", "noise_covariance")
        },
        "row_shape": data.row_shape,
        "transform": model.transform,
        "solver": solver and (type(solver).__name__, vars(solver)),
        "search": _search_record(model.search),
        "schema": schema | {"inputs": schema["inputs"] and list(map(tuple, schema["inputs"]))},
        "training": model.training,
        "settled": model.detached,
    }


def _regression(record: dict[str, Any]) -> ExactModel:
    fields, schema, solver = record["data"], record["schema"], None
    y = fields["y"].reshape(len(fields["y"]), *record["row_shape"])
    data = Observations(
        fields["x"],
        y if fields["directions"] is None else fields["y"],
        directions=fields["directions"],
    )
    data.noise, data.noise_covariance = fields["noise"], fields["noise_covariance"]
    data.sources = tuple(NoiseSource(*source) for source in record["sources"])
    if record["solver"] is not None:
        solver = object.__new__(_SOLVERS[record["solver"][0]])
        vars(solver).update(record["solver"][1])
    options = {name: record[name] for name in ("mean", "likelihood", "transform")}
    model = ExactModel(data, record["kernel"], solver=solver, **options).train(record["training"])
    inputs = schema["inputs"] and tuple(Input(*column) for column in schema["inputs"])
    model.schema, model.search = Schema(**schema | {"inputs": inputs}), _search(record["search"])
    if record["settled"]:
        model.mark_fitted(model.search, [])
    return model


@torch.no_grad()
def _probes(model: ExactModel | StateModel) -> dict[str, Tensor]:
    """Values at a few points, by which `load` knows that it has rebuilt the same functions."""
    regression = model if isinstance(model, ExactModel) else model.regression
    process = regression.process.snapshot()
    assert process.data is not None
    problem = process.problem(process.data)
    x = some(problem.x, 3)
    terms = problem.terms(x, x)
    deviations = total(term.diagonal().real for term in terms).sqrt()[..., None]
    weights = torch.arange(1, deviations.numel() + 1).to(x).view(deviations.shape)
    weights = (weights / deviations).where(deviations > 0, 0)  # so that no output drowns another
    found = {"kernel": total(term.matmul(weights) for term in terms), "mean": process.mean(x)}
    if isinstance(model, StateModel):
        found["mean"] = model.space.states(simulated(model.simulator, model.space, x)).flatten()
    return found


@on_host()
def load(
    path: str | os.PathLike,
    *,
    kernel: Kernel | None = None,
    mean: Any = None,
    parts: Iterable[Any] = (),
) -> Any:
    """The `ExactModel` or `StateModel` that `save` wrote, on the CPU. No code in the file is run.

    The other arguments are needed only if the model has classes or functions of your own. They are
    copied, and given the saved values of their parameters.

    Args:
        kernel: one built as that which was fitted.
        mean: the function or module, or the simulator of a `StateModel`.
        parts: any others, such as a noise kernel.
    """
    document, arrays = saving.read(path)
    decode = saving.Decoder(arrays, [kernel, mean, *parts])
    try:
        record = decode(document["model"])
        model: ExactModel | StateModel = _regression(record["regression"])
        if (states := record.get("states")) is not None:
            space, search = Space(states["dims"]), _search(states["search"])
            model = StateModel(space, model, search, **{k: states[k] for k in _STATE_FIELDS})  # type: ignore[arg-type]
        expected = {name: record["probes"][name] for name in ("kernel", "mean")}
    except saving.MissingPart:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} holds no model that opgp can rebuild ({error!r}).") from error
    for name, found in _probes(model).items():
        saved = expected[name]
        sizes = saved.abs().amax(0)  # of each output
        if found.shape != saved.shape or not ((found - saved).abs() <= 1e-4 * sizes).all():
            raise ValueError(
                f"The {name} does not give the values that it gave when {path} was saved. If you "
                "passed your own, pass the one that the model was fitted with."
            )
    return model
