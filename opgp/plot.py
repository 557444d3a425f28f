"""Pictures of models, with matplotlib. Each function returns the figure, and takes `axes=`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from ._utils.arrays import ArrayLike, as_tensor, correlation, some
from .dilation.rkhs import point_blocks
from .likelihoods import Classes
from .models.exact import ExactModel
from .models.linked import column_names
from .process.prediction import Prediction
from .quantum import States
from .quantum.objects import listed

__all__ = ["calibration", "correlations", "predictions", "trajectories", "vector_field"]

MAX_PANELS = 24
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # names are never markup


def _panels(count: int, axes: Any, size: tuple[float, float], across: int = 1) -> list[Axes]:
    if axes is not None:
        if len(given := list(np.ravel(axes))) != count:
            raise ValueError(f"axes must hold {count} Axes, not {len(given)}.")
        return given
    if not 0 < count <= MAX_PANELS:
        raise ValueError(f"That is {count} panels; choose from 1 to {MAX_PANELS} to show.")
    across = max(across, math.ceil(count / 6))
    down = math.ceil(count / across)
    figure = pyplot.figure(figsize=(size[0] * across, size[1] * down + 0.5), layout="constrained")
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]


def _figure(axes: Axes) -> Any:
    return axes.get_figure(root=True)


def _names(model: ExactModel, *, latent: bool = False) -> list[str]:
    """Of the columns of a prediction, or of its latent law."""
    schema, d = model.schema, model.data.d
    named = schema.outputs if len(schema.outputs or ()) == d else None
    numbers = tuple(
        tuple(map(str, range(one.width + 1))) if isinstance(one, Classes) else None
        for one in model.likelihoods
    )
    names = named or [f"output {i}" for i in range(d)]
    return list(column_names(model.likelihoods, names, schema.levels or numbers)[latent])


def _like_predictions(model: ExactModel, values: np.ndarray) -> np.ndarray:
    """(n, d), with a column of ones and zeros for each class."""
    columns = [
        np.where(np.isnan(y), np.nan, y == np.arange(one.width + 1))
        if isinstance(one, Classes)
        else y
        for one, y in zip(model.likelihoods, values.T[..., None], strict=True)
    ]
    return np.hstack(columns)


def _input_names(model: ExactModel) -> list[str]:
    inputs, p = model.schema.inputs, model.data.x.shape[1]
    if inputs is None:
        return ["x"] if p == 1 else [f"x[{i}]" for i in range(p)]
    return [c.name + " (UTC)" * ("with a" in c.kind) if c.origin else str(c) for c in inputs]


def _table(values: Tensor) -> np.ndarray:
    return values.numpy(force=True).reshape(len(values), -1)


def _observed(model: ExactModel, *, outliers: bool = False) -> np.ndarray:
    """(n, d): the ordinary values, or the outliers, that are single outputs; and NaN elsewhere.

    Counts are for each unit of exposure, or for each trial.
    """
    data = model.data
    values = data.values.where(model.outliers.view_as(data.values) == outliers, torch.nan)
    if data.settings is not None:
        counted = [one.setting in ("exposure", "trials") for one in model.likelihoods]
        values = values / data.settings.where(data.observed.new_tensor(counted)[data.outputs], 1)
    if data.directions is None:
        return _like_predictions(model, _table(values))
    picks = (data.directions == 1) & (data.directions.count_nonzero(-1) == 1)[..., None]
    return _table(values[..., None].where(picks, torch.nan).nanmean(1))


def _typical(model: ExactModel) -> Tensor:
    """A point (p,): the median of each input, or its commonest level."""
    point = model.data.x.median(0).values
    for column, name in enumerate(model.schema.categorical):
        if name:
            point[column] = model.data.x[:, column].mode().values
    return point


def _bars(axes: Axes, x: np.ndarray, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Any:
    (line,) = axes.plot(x, mean, "o")
    axes.vlines(x, lower, upper, color=line.get_color(), alpha=0.4, linewidth=5)
    return line


def _band(axes: Axes, x: np.ndarray, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Any:
    (line,) = axes.plot(x, mean, linewidth=1.3)
    axes.fill_between(x, lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
    return line


@torch.no_grad()
def predictions(
    model: ExactModel,
    x: ArrayLike | None = None,
    *,
    along: str | int | None = None,
    outputs: Sequence[str | int] | None = None,
    level: float = 0.95,
    noisy: bool = False,
    axes: Any = None,
) -> Figure:
    """Each output against one input: the mean, a band, and the data if there is no other input.

    Values that `fit` set aside as outliers are red crosses.

    Args:
        model: a model with d outputs, as from `opgp.fit`.
        x: where to predict, (m,), (m, p) or a table. By default across the data, with other inputs
            at their medians or commonest levels.
        along: the input on the horizontal axis, by name or position, if there are several. A
            categorical one gets a bar for each level.
        outputs: which to show, by name or position; by default all.
        level: the probability of the band, between 0 and 1.
        noisy: whether the band is for new observations.
        axes: a matplotlib `Axes` for each output shown. By default a new figure is made.

    Returns:
        The figure, with a panel for each output.

    Raises:
        ValueError: if there are several inputs and no `along`, a name or position is unknown,
            `axes` has the wrong length, or a new figure would have over 24 panels.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, plot
        >>> x = torch.linspace(0, 3, 6, dtype=torch.float64)
        >>> data = opgp.Observations(x, torch.stack([x.sin(), x.cos()], 1))
        >>> model = opgp.ExactModel(data, kernels.Separable(RBFKernel(), torch.eye(2)))
        >>> len(plot.predictions(model).axes)
        2
    """
    known, inputs, names = model.data.x, model.schema.inputs, _names(model)
    if along is None and known.shape[1] > 1:
        raise ValueError(f"The model has {known.shape[1]} inputs; choose one with along=.")
    columns = [c.name for c in inputs] if inputs else _input_names(model)
    column = _position(along or 0, columns, "along")
    inputs = model.schema.including(x).inputs
    levels = inputs[column].levels if inputs else None
    if x is None and levels:
        points = _typical(model).repeat(len(levels), 1)
        points[:, column] = torch.arange(len(levels)).to(known)
    elif x is None:
        points = _typical(model).repeat(500, 1)
        low, high = known[:, column].aminmax()
        points[:, column] = torch.linspace(0, 1, 500).to(known) * (high - low) + low
    else:
        points = model.prior.kernel.encode(model.schema.points(x))
    law = model.predict(points := points[points[:, column].argsort()], noisy=noisy)
    curves, seen = [_table(v) for v in (law.mean, *law.interval(level))], _observed(model)
    outliers = _observed(model, outliers=True)
    new, old = (_table(part)[:, column] for part in (points, known))
    new, old = (inputs[column].restore(part) if inputs else part for part in (new, old))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    keys = range(len(names)) if outputs is None else outputs
    chosen = [_position(key, names, "outputs") for key in keys]
    panels, draw = _panels(len(chosen), axes, (8, 1.9)), _bars if levels else _band
    for panel, i in zip(panels, chosen, strict=True):
        parts = (np.real, np.imag) if model.complex else (np.real,)
        lines = [draw(panel, new, *(part(curve[:, i]) for curve in curves)) for part in parts]
        for part, line in zip(parts, lines, strict=True) if known.shape[1] == 1 else ():
            colour, present = line.get_color() if model.complex else "black", ~np.isnan(seen[:, i])
            panel.plot(
                old[present], part(seen[present, i]), ".", color=colour, markersize=2.5, zorder=1
            )
            if (wild := ~np.isnan(outliers[:, i])).any():
                panel.plot(
                    old[wild], part(outliers[wild, i]), "x", color="tab:red", label="outlier"
                )
        if model.complex:
            panel.legend(lines, ["real", "imaginary"])
        if new.dtype.kind == "M":
            panel.xaxis.set_major_formatter(ConciseDateFormatter(panel.xaxis.get_major_locator()))
        if levels:
            panel.set_xticks(range(len(levels)), levels, rotation=45, ha="right", **_PLAIN)
        panel.set_ylabel(names[i], **_PLAIN)
    panels[-1].set_xlabel(_input_names(model)[column], **_PLAIN)
    return _figure(panels[0])


def _position(key: str | int, names: list[str], argument: str) -> int:
    if str(key) in names:
        return names.index(str(key))
    if isinstance(key, str) or not 0 <= key < len(names):
        raise ValueError(f"{argument} has {key!r}, which is none of {names} or their positions.")
    return key


@torch.no_grad()
def correlations(model: ExactModel, *, axes: Any = None) -> Figure:
    """Between the outputs at a point: of the signal, averaged over the data, and of learned noise.

    They are those of the best single model. For a complex model it shows their moduli.

    Args:
        model: a model with d outputs, as from `opgp.fit`.
        axes: a matplotlib `Axes` for each panel. By default a new figure is made.

    Returns:
        The figure, with a panel for the signal and, if noise was learned, one for the noise.

    Raises:
        ValueError: if `axes` has the wrong length.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, plot
        >>> x = torch.linspace(0, 3, 6, dtype=torch.float64)
        >>> data = opgp.Observations(x, torch.stack([x.sin(), x.cos()], 1))
        >>> model = opgp.ExactModel(data, kernels.Separable(RBFKernel(), torch.eye(2)))
        >>> plot.correlations(model).axes[0].get_title()
        'Signal'
    """
    x = some(model.prior.problem(model.data).x, 100)
    matrices = {"Signal": point_blocks(model.prior.kernel, x).mean(0)}
    if (noise := model.learned_noise) is not None and (matrix := noise(x.dtype)).any():
        matrices["Noise"] = matrix
    panels = _panels(len(matrices), axes, (4.6, 3.8), len(matrices))
    names = _names(model, latent=True)
    for panel, (title, matrix) in zip(panels, matrices.items(), strict=True):
        values = _table(correlation(matrix).abs() if matrix.is_complex() else correlation(matrix))
        image = panel.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set_title(title + ", modulus" * matrix.is_complex())
        if len(names) <= 30:
            panel.set_xticks(range(len(names)), names, rotation=45, ha="right", **_PLAIN)
            panel.set_yticks(range(len(names)), names, **_PLAIN)
        for (i, j), value in np.ndenumerate(values) if len(names) <= 8 else ():
            colour = "white" if abs(value) > 0.6 else "black"
            panel.text(j, i, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=8)
    _figure(panels[0]).colorbar(image, ax=panels, label="correlation")
    return _figure(panels[0])


@torch.no_grad()
def calibration(
    model: ExactModel,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    noise: ArrayLike | None = None,
    axes: Any = None,
) -> Figure:
    """How often intervals hold new observations, against how often they should, for each output.

    It uses the held-out x and y, with their known `noise`, or else leaves each row out in turn.
    Intervals of counts and labels hold whole values, so their curves lie above the diagonal.

    Args:
        model: a model with d outputs, as from `opgp.fit`.
        x: held-out points, (m,), (m, p) or a table.
        y: the values there, (m,), (m, d) or a table, with NaN for gaps.
        noise: the known variances of those values.
        axes: one matplotlib `Axes` to draw on. By default a new figure is made.

    Returns:
        The figure, with a curve for each output. A calibrated model follows the diagonal.

    Raises:
        ValueError: if only one of x and y is given, or y has the wrong shape.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, plot
        >>> x = torch.linspace(0, 3, 6, dtype=torch.float64)
        >>> data = opgp.Observations(x, torch.stack([x.sin(), x.cos()], 1))
        >>> model = opgp.ExactModel(data, kernels.Separable(RBFKernel(), torch.eye(2)))
        >>> plot.calibration(model).axes[0].get_xlabel()
        'probability of the interval'
    """
    if (x is None) != (y is None):
        raise ValueError("Pass both x and y, or neither.")
    law: Prediction = model.loo() if x is None else model.predict(x, noisy=True, noise=noise)
    truth, picks = model.data.y, model.data.directions
    if x is not None:
        _, table, _, picks = model.schema.arrays(x, y, None, None)
        truth = as_tensor(table, "y")
    if picks is None and truth.numel() == len(truth) * model.data.d:
        truth = torch.as_tensor(_like_predictions(model, _table(truth)))
    if len(truth) != len(law.mean) or truth.numel() != law.mean.numel():
        raise ValueError(f"y must have shape {tuple(law.mean.shape)}, not {tuple(truth.shape)}.")
    values, levels, shares = _table(truth), np.linspace(0.02, 0.98, 49), []
    if picks is not None and model.schema.task is not None:  # a column for each task
        values = np.where(_table(torch.as_tensor(picks)) == 1, values, np.nan)
    for level in levels:
        lower, upper = map(_table, law.interval(level))
        parts = (np.real, np.imag) if model.complex else (np.real,)
        inside = np.mean([(p(lower) <= p(values)) & (p(values) <= p(upper)) for p in parts], 0)
        shares.append(np.ma.masked_array(inside, np.isnan(values)).mean(0).filled(np.nan))
    (panel,) = _panels(1, axes, (4.6, 4))
    panel.plot([0, 1], [0, 1], "k:", linewidth=1)
    lines = panel.plot(levels, shares)
    if len(lines) == len(_names(model)) <= 12:
        for text in panel.legend(lines, _names(model)).get_texts():
            text.set(**_PLAIN)
    panel.set(xlabel="probability of the interval", ylabel="share of values inside", aspect="equal")
    return _figure(panel)


@torch.no_grad()
def vector_field(model: ExactModel, *, arrows: int = 20, axes: Any = None) -> Figure:
    """The first two outputs as arrows over the first two inputs, on the deviation of that vector.

    The data are in red, and a cross marks each point with an outlier. Further inputs are held at
    their medians or commonest levels.

    Args:
        model: a model with d outputs, as from `opgp.fit`.
        arrows: the number of arrows along each side.
        axes: one matplotlib `Axes` to draw on. By default a new figure is made.

    Returns:
        The figure.

    Raises:
        ValueError: if the model is complex, has fewer than two inputs or two outputs, or one of
            its first two inputs is categorical.

    Examples:
        >>> import torch, opgp
        >>> from opgp import kernels, plot
        >>> x = torch.rand(6, 2, dtype=torch.float64)
        >>> model = opgp.ExactModel(opgp.Observations(x, x), kernels.CurlFree())
        >>> plot.vector_field(model, arrows=4).axes[0].get_xlabel()
        'x[0]'
    """
    known = model.data.x
    if min(known.shape[1], model.data.d) < 2 or model.complex:
        raise ValueError("A vector field needs at least two inputs and two real outputs.")
    if any(model.schema.categorical[:2]):
        raise ValueError("A vector field needs its first two inputs to be numbers, not categories.")
    old = _table(known)
    east, north = np.meshgrid(*np.linspace(old[:, :2].min(0), old[:, :2].max(0), arrows).T)
    points = _typical(model).repeat(east.size, 1)
    points[:, :2] = torch.from_numpy(np.column_stack([east.ravel(), north.ravel()]))
    law, (panel,) = model.predict(points), _panels(1, axes, (6.4, 4.8))
    mean, deviation = _table(law.mean)[:, :2], np.sqrt(_table(law.variance)[:, :2].sum(1))
    image = panel.contourf(east, north, deviation.reshape(east.shape), 12, cmap="Blues", alpha=0.7)
    scale = arrows * (np.hypot(*mean.T).max() or 1)
    style: dict[str, Any] = {"scale": scale, "angles": "xy", "width": 0.003}
    panel.quiver(east, north, *mean.T, **style)
    step = 1 + len(old) // 300
    panel.quiver(*old[::step, :2].T, *_observed(model)[::step, :2].T, color="tab:red", **style)
    if (wild := ~np.isnan(_observed(model, outliers=True)[:, :2]).all(1)).any():
        panel.plot(*old[wild, :2].T, "x", color="tab:red", label="outlier")
    _figure(panel).colorbar(image, ax=panel, label="standard deviation")
    panel.set_xlabel(_input_names(model)[0], **_PLAIN)
    panel.set_ylabel(_input_names(model)[1], **_PLAIN)
    return _figure(panel)


def trajectories(
    states: States, operators: Any = None, *, along: int = 0, level: float = 0.95, axes: Any = None
) -> Figure:
    """Expectation values of predicted states against a column of s, with bands.

    By default each qubit has a panel with its three Bloch components. `operators` share one panel.

    Args:
        states: as from `StateModel.predict`.
        operators: what to show, as for `States.expect`.
        along: the column of s on the horizontal axis.
        level: the probability of the band, between 0 and 1.
        axes: a matplotlib `Axes` for each panel. By default a new figure is made.

    Returns:
        The figure.

    Raises:
        ValueError: if the subsystems are not qubits and no operators are given, or `axes` has the
            wrong length.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, plot, quantum
        >>> data = quantum.Measurements.from_states([0.0, 1.0], [[1, 0], [0.6, 0.8]], errors=0.1)
        >>> fixed = kernels.Separable(RBFKernel(), torch.eye(3)).requires_grad_(False)
        >>> model = quantum.fit_states(data, kernel=fixed, excess_noise=False)
        >>> plot.trajectories(model.predict([0.0, 0.5, 1.0])).axes[0].get_ylabel()
        'qubit 0'
    """
    count = len(states.space.dims)
    if operators is not None:
        groups = {"": listed(operators)}
    elif states.space.is_qubits:
        groups = {
            f"qubit {q}": ["I" * q + c + "I" * (count - q - 1) for c in "XYZ"] for q in range(count)
        }
    else:
        raise ValueError("Only qubits have Bloch components; pass operators.")
    s, panels = _table(states.s)[:, along], _panels(len(groups), axes, (8, 2.8))
    order = s.argsort()
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        law = states.expect(group)
        curves = np.stack([_table(v)[order] for v in (law.mean, *law.interval(level))])
        lines = [_band(panel, s[order], *curves[..., i]) for i in range(len(group))]
        names = [o if isinstance(o, str) else f"operator {i}" for i, o in enumerate(group)]
        labels = [f"⟨{name}⟩" for name in names]
        panel.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5))
        panel.set_ylabel(title)
    panels[-1].set_xlabel("s")
    return _figure(panels[0])
