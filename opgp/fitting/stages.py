"""The stages of a fit: exact dependence, outliers and noise, structure, and the average."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import first_index
from .._utils.modules import independent_copy
from ..data.observations import Observations
from ..data.schema import Schema
from ..kernels import Covariance, OperatorKernel, Separable, TensorProduct, as_operator_kernel
from ..kernels.means import Mean, as_mean
from ..kernels.stock import is_scalar
from ..likelihoods.outputs import Likelihoods
from ..models.aside import Aside, without
from ..models.average import Average, Parts
from ..models.linear import named_mean
from ..models.moments import Moments
from ..models.transforms import Transform, log_of
from ..solvers import Solver
from .dependence import Derived, pasted_rows
from .noise_forms import hides_signal, require_varying, screen, vary_noise
from .own_kernels import differing_outputs
from .search import Comparison, Search, only
from .shared_kernels import Columns, Menu
from .starts import mean_for_slopes, start_behind_links, start_mean
from .stopping import Network, has_many_weights
from .training import Training


class Request(NamedTuple):
    """The arguments of `fit` that say what to learn. `kernel` is already a copy."""

    schema: Schema
    kernel: Kernel | None
    mean: Any
    transform: Transform
    excess_noise: bool
    solver: Solver | None
    max_steps: int
    likelihoods: Likelihoods | None


class Learned(NamedTuple):
    parts: Parts
    search: Search
    average: Average | None
    aside: Aside | None
    solver: Solver | None
    levels: Tensor | None
    sites: Tensor | None


def learn(
    data: Observations,
    request: Request,
    on_step: Callable[[], object],
    *,
    adapts: bool,
    varies: bool,
    average: bool,
) -> Learned:
    """`adapts` says whether the noise may vary and values be set aside as outliers, and `varies`
    that it must vary. With `likelihoods`, the data are already on the modelled scale."""
    aside, kernel = Aside.nothing(data), request.kernel
    if (
        request.excess_noise
        and not request.likelihoods
        and (originals := pasted_rows(data)) is not None
    ):
        aside = Aside(aside.outliers, originals)
    kept = without(data, aside.mask)
    scalar = kernel is None or is_scalar(kernel, data.x)
    plain = len(data.tensors) == 2 and not data.sources and len(data.output_shape) == 1
    free = request.mean is None and not request.transform and request.excess_noise
    if derived := Derived.of(kept) if scalar and plain and free else None:
        kept = derived.reduced(kept)
    is_complex = data.dtype.is_complex
    if kernel is not None:
        if scalar:
            factors = [Covariance(d, complex=is_complex) for d in kept.output_shape or (1,)]
            kernel = Separable(kernel, TensorProduct(*factors) if factors[1:] else factors[0])
        kernel, is_complex = operator_kernel(kernel, kept)
    columns = _columns(request.schema, data.x)
    skipped = [name is not None for name in columns.categorical]
    ragged = kernel is not None and kernel.reader is not None
    adapts = adapts and all(source.rows is None for source in data.sources)

    def prepare(outliers: Tensor) -> Training:
        return _training(without(kept, outliers), request, columns, kernel, is_complex, on_step)

    def train_network(outliers: Tensor) -> Network:
        """From the weights that were given. Later candidates take the result as it is."""
        nonlocal kernel, request
        kernel, request = given
        if request.likelihoods:
            raise ValueError(
                "fit trains a network only under Gaussian noise. Freeze it with "
                "requires_grad_(False), or train it in an opgp.VariationalModel."
            )
        network = Network.trained(prepare(outliers), kernel, columns)
        kernel = None if kernel is None else network.parts.kernel
        request = request._replace(mean=None if request.mean is None else network.parts.mean)
        return network

    def vary(found: Comparison) -> None:
        if adapts and not ragged:
            vary_noise(found, skipped)

    def first(found: Comparison) -> None:
        if kernel is None:
            (menu := Menu(found, columns)).first()
            vary(found)
            if menu.free and not (varies or request.likelihoods):
                menu.bumps()
        else:
            only(independent_copy(kernel) if adapts else kernel, found)
            vary(found)
        if varies:
            require_varying(found, skipped)

    outliers = torch.zeros_like(kept.observed)
    given = kernel, request
    network = train_network(outliers) if has_many_weights(kept, kernel, request.mean) else None
    if adapts:
        found, outliers = screen(prepare, first, outliers, network.held if network else None)
        if network and outliers.any():  # they stopped it too soon
            network = train_network(outliers)
            first(found := Comparison(prepare(outliers)))
    else:
        first(found := Comparison(prepare(outliers)))
    if kernel is None:
        _structures(Menu(found, columns))
        vary(found)
        if varies:
            for name in found.steady:
                del found[name]
        elif hides_signal(found):
            _structures(Menu(steady := found.steady, columns))
            vary(steady)
            found.merge(steady)
    parts, search = found.finish()
    sites = found.leader.candidate.sites
    settled = None if sites is None else sites.start()
    if network:
        search, members = network.finish(found, search, average)
    else:
        members = found.average() if average else None
    if derived:
        parts, outliers = derived.lifted(parts), derived.outliers(outliers) & data.observed
        if members:
            members.members = [derived.lifted(member) for member in members.members]
    aside, training = Aside(outliers[aside.originals], aside.originals), found.training
    return Learned(
        parts,
        search,
        members,
        aside if aside.mask.any() else None,
        training.solver,
        training.levels,
        settled,
    )


def _structures(menu: Menu) -> None:
    menu.singles()
    menu.sums()
    if menu.free:
        menu.simple()
        menu.seasons()
    differing_outputs(menu)


def _columns(schema: Schema, x: Tensor) -> Columns:
    """Plain numbers may be a time too: a lone column, or the first by which the rows are sorted."""
    inputs, p = schema.inputs or (), x.shape[1]
    categorical = list(schema.categorical) if len(inputs) == p else p * [None]
    times = [i for i, part in enumerate(inputs) if part.kind != "numbers" and not categorical[i]]
    if not times:
        rising = ((x[1:] >= x[:-1]).all(0) & (x[-1] > x[0])) | (p == 1)
        times = [i for i in rising.nonzero()[:, 0].tolist() if not categorical[i]][:1]
    return Columns(categorical, times)


def _training(
    data: Observations,
    request: Request,
    columns: Columns,
    kernel: OperatorKernel | None,
    is_complex: bool,
    on_step: Callable[[], object],
) -> Training:
    """With the mean and the moments that all candidates start from."""
    modelled, mean = log_of(data, request.transform), request.mean
    categorical = columns.categorical
    mean = mean_for_slopes(kernel, modelled) if mean is None else mean
    scaling = "each" if kernel is None else kernel.output_scaling
    moments = Moments.of(modelled, scaling if mean is None else "each")
    if scaling == "each" and (unseen := moments.counts == 0).any():
        named = request.schema.outputs if len(request.schema.outputs or ()) == data.d else None
        which = repr(named[int(unseen.nonzero()[0])]) if named else first_index(unseen)
        raise ValueError(
            f"Output {which} of y is never observed, so nothing can be learned "
            "about it. Drop that column, or give a kernel with a fixed coupling."
        )
    if mean is None:
        centre = moments.centre.to(data.x.dtype.to_complex()) if is_complex else moments.centre
        learned = scaling not in ("value", "none")
        mean = Mean(centre[0] if scaling == "shared" else centre, learned=learned)
    else:
        mean = independent_copy(as_mean(named_mean(mean, modelled, kernel, categorical))).to(data.x)
        start_mean(mean, modelled, moments.centre)
        moments = Moments.of(modelled, mean=mean)
    if request.likelihoods is not None:
        moments = start_behind_links(moments, mean, data, request.likelihoods)
    unlogged = data if request.transform and data.has_known_noise else None
    options = request.excess_noise, is_complex, request.solver, request.max_steps
    return Training(
        modelled,
        moments,
        mean,
        *options,
        on_step,
        unlogged,
        transform=request.transform,
        likelihoods=request.likelihoods,
    )


def operator_kernel(kernel: Kernel, data: Observations) -> tuple[OperatorKernel, bool]:
    """It on the data's device, checked against them; and whether the model is complex."""
    result = as_operator_kernel(kernel).to(data.x)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a kernel may draw weights when first called
        space = result.output_space(data.x)
    if space.d != data.d:
        raise ValueError(f"kernel has {space.d} outputs, but the data have {data.d}.")
    return result, data.dtype.is_complex or space.complex
