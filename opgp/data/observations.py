"""Data as a value."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn
from torch.nn.functional import pad

from .._utils.arrays import (
    ArrayLike,
    as_covariance,
    as_inputs,
    as_tensor,
    first_index,
    pack,
    require_finite,
    same_width,
    unpack,
)
from .._utils.devices import accelerator
from ..kernels import Coupling, as_operator_kernel
from ..linalg.matrices import identity
from ..linalg.terms import common_dtype
from .layout import Layout
from .limits import require_distinct


class NoiseSource(NamedTuple):
    """Noise with parameters: a kernel, or a module that returns a (d, d) covariance."""

    module: nn.Module
    rows: Tensor | None = None  # where it acts; None for everywhere


class Observations:
    """Numbers y = ⟨a, f(s)⟩ + noise, where ⟨a, b⟩ = a* b. The arrays are copied.

    The three kinds of noise add up.

    Args:
        x: points, (n,) or (n, p).
        y: (n, d), (n,) or (n, d1, d2, ...), real or complex. NaN means not observed.
        directions: the vectors a: (n, d) with y (n,), or (n, q, d) with y (n, q). By default y
            holds the outputs themselves.
        noise: known variances: a number, one for each column or each row of y, or y's shape.
        noise_covariance: of noise on H, drawn anew for each row: (d, d), (n, d, d), or an
            `opgp.Covariance` to learn it.
        noise_kernel: of noise on H that is correlated across points. Observations that are given
            the same kernel object share one draw of it.

    Attributes:
        x: the points, (n, p).
        y: the values, (n,) or (n, q). Further axes of a row are flattened.
        directions: None, or the vectors a, (n, q, d).
        noise: None, or the known variances, (n, q) or shared as (1, q).
        noise_covariance: None, or the known covariances, (n, d, d) or shared as (1, d, d).

    Raises:
        TypeError: if an array does not hold numbers, x or `noise` is complex, or `noise_kernel` is
            not a kernel.
        ValueError: if the shapes do not fit, x is not finite, y is infinite or all NaN, a variance
            is negative, a covariance is not positive semidefinite, or single precision merges the
            points.

    Examples:
        >>> import math, opgp
        >>> opgp.Observations([0.0, 1.0], [[1.0, 2.0], [3.0, math.nan]], noise=0.1)
        Observations(3 values in 2 rows, 2 outputs)
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        directions: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        noise_covariance: ArrayLike | Coupling | None = None,
        noise_kernel: Kernel | None = None,
    ) -> None:
        self.x = as_inputs(x)
        require_distinct(self.x, self.x.dtype)
        self.y = _as_targets(y, len(self.x))
        self._shape = tuple(self.y.shape[1:])
        self.y = self.y.flatten(1) if self.y.ndim > 2 else self.y  # tensors are held flat
        self.directions = None
        if directions is not None:
            self.directions = as_directions(directions, len(self.x))
            if self.directions.shape[:2] != self.values.shape:
                raise ValueError(
                    f"directions must have shape {(*self.y.shape, 'd')} to go with y of shape "
                    f"{tuple(self.y.shape)}, not {tuple(as_tensor(directions, '').shape)}."
                )
        self.noise = None if noise is None else as_variances(noise, self.observed, self._shape)
        self.noise_covariance = None
        self.sources: tuple[NoiseSource, ...] = ()
        if isinstance(noise_covariance, Coupling):
            self.sources += (NoiseSource(noise_covariance),)
        elif noise_covariance is not None:
            self.noise_covariance = as_noise_covariance(noise_covariance, len(self.x), self.d)
        if noise_kernel is not None:
            as_operator_kernel(noise_kernel, "noise_kernel")
            self.sources += (NoiseSource(noise_kernel),)
        devices = {tensor.device for tensor in self.tensors} - {torch.device("cpu")}
        if len(devices) > 1:
            raise ValueError(f"The observations lie on several devices: {devices}.")
        for device in devices:  # lists and NumPy arrays follow the tensors
            vars(self).update(vars(self.map(partial(Tensor.to, device=device))))

    _FIELDS = ("x", "y", "directions", "noise", "noise_covariance", "settings", "sites")

    settings: Tensor | None = None
    """In a model's data, the exposure, trials or limit of each value, (n, q)."""

    sites: Tensor | None = None
    """Where y stands for values that are not Gaussian: those, their settings, and the share of
    `noise` that goes with them, (n, q, 3). It is zero for the others."""

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        count = int(self.observed.sum())
        return f"Observations({count} values in {len(self)} rows, {self.d} outputs)"

    @property
    def values(self) -> Tensor:
        """The values y as (n, q), with NaN at the gaps."""
        return self.y[:, None] if self.y.ndim == 1 else self.y

    @property
    def observed(self) -> Tensor:
        """Which of `values` are not gaps, as booleans (n, q)."""
        return ~self.values.isnan()

    @property
    def d(self) -> int:
        """The number of outputs."""
        return (self.values if self.directions is None else self.directions).shape[-1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of f at one point, which is () for a plain one-dimensional y."""
        return self._shape if self.directions is None else (self.d,)

    @property
    def outputs(self) -> Tensor:
        """For each of `values`, the output that it is of, or mostly of."""
        if self.directions is None:
            return torch.arange(self.d, device=self.x.device).expand(len(self), -1)
        return self.directions.abs().argmax(-1)

    @property
    def unmixed(self) -> bool:
        """Whether each value is of a single output, as in a wide or a long table."""
        return self.directions is None or picks_outputs(self.directions)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of y, as it was given."""
        return self._shape

    @property
    def has_known_noise(self) -> bool:
        """Whether any known variance or covariance is not zero."""
        return any(t is not None and bool(t.any()) for t in (self.noise, self.noise_covariance))

    @property
    def tensors(self) -> list[Tensor]:
        return [t for name in self._FIELDS if (t := getattr(self, name)) is not None]

    @property
    def dtype(self) -> torch.dtype:
        """The precision of x and y; complex if anything given is."""
        real = common_dtype([self.x, self.y]).to_real()
        return real.to_complex() if any(t.is_complex() for t in self.tensors) else real

    @cached_property
    def layout(self) -> Layout:
        groups = [source.rows for source in self.sources if source.rows is not None]
        return Layout.of(self.x, self.observed, self.directions, groups)

    def replace(self, **changes: object) -> "Observations":
        """A copy with other tensors, unchecked. They must have the same gaps and repeats."""
        self.layout  # noqa: B018 (found once, then shared by the copies)
        result = copy.copy(self)
        vars(result).update(changes)
        return result

    def map(self, function: Callable[[Tensor], Tensor]) -> "Observations":
        """A copy with `function` applied to each tensor, as for a move to another device.

        Args:
            function: from a tensor to one of the same shape. Its results are not checked.

        Returns:
            The new observations, which share any noise modules with these.
        """
        result = copy.copy(self)
        vars(result).pop("layout", None)
        for name in self._FIELDS:
            if (tensor := getattr(self, name)) is not None:
                setattr(result, name, function(tensor))
        result.sources = tuple(
            NoiseSource(module, rows if rows is None else rows.to(result.x.device))
            for module, rows in self.sources
        )
        return result

    def following(self, kernel: Kernel) -> "Observations":
        """These observations, moved from the host if `kernel` is elsewhere."""
        device = accelerator(self.x, kernel) or self.x.device
        return self if device == self.x.device else self.map(partial(Tensor.to, device=device))

    def convert(self, function: Callable[[Tensor], Tensor]) -> "Observations":
        """`map` for the conversions of `Module.to`, which know only real tensors."""
        result = self.map(lambda tensor: unpack(function(pack(tensor))))
        if result.x.dtype != self.x.dtype:
            require_distinct(self.x, result.x.dtype)
        return result

    def take(self, rows: Tensor) -> "Observations":
        """Selects rows, with their directions and noise.

        Args:
            rows: a tensor of positions, (k,), or a boolean mask, (n,).

        Returns:
            The observations of those rows.
        """
        result = self.map(lambda tensor: tensor[rows] if len(tensor) == len(self) else tensor)
        result.sources = tuple(
            NoiseSource(module, mask if mask is None else mask[rows])
            for module, mask in self.sources
        )
        return result


def picks_outputs(directions: Tensor) -> bool:
    """Whether each is a unit vector, as in long format."""
    return bool((((directions == 1).sum(-1) == 1) & (directions.count_nonzero(-1) == 1)).all())


def _as_targets(y: ArrayLike, n: int) -> Tensor:
    targets = as_tensor(y, "y")
    if targets.ndim == 0 or len(targets) != n or 0 in targets.shape[1:]:
        hint = " Pass its transpose." if targets.ndim == 2 and targets.shape[1] == n else ""
        raise ValueError(
            f"y must have shape ({n},) or ({n}, d), one row for each point of x, "
            f"not {tuple(targets.shape)}.{hint}"
        )
    if targets.isinf().any():
        raise ValueError(f"y{first_index(targets.isinf())} is infinite; use NaN to leave it out.")
    if n and targets.isnan().all():
        raise ValueError("Nothing is observed: every value of y is NaN. Give at least one.")
    return targets


def as_directions(directions: ArrayLike, n: int) -> Tensor:
    """(n, q, d)."""
    vectors = as_tensor(directions, "directions")
    if vectors.ndim not in (2, 3) or len(vectors) != n:
        raise ValueError(
            f"directions must have shape ({n}, d) or ({n}, q, d), one row for each point of x, "
            f"not {tuple(vectors.shape)}."
        )
    require_finite(vectors, "directions", "they must be finite; mark a gap with NaN in y")
    return vectors[:, None] if vectors.ndim == 2 else vectors


def as_variances(
    noise: ArrayLike, observed: Tensor, row_shape: tuple[int, ...], name: str = "noise"
) -> Tensor:
    """Variances for values of the shape of `observed`, as (n, q), or (1, q) if rows share them."""
    variances, (n, q) = as_tensor(noise, name).to(observed.device), observed.shape
    if variances.is_complex():
        raise TypeError("noise holds variances E|e|², which are real.")
    shape = tuple(variances.shape)
    if len(row_shape) > 1 and shape[-len(row_shape) :] == row_shape:
        variances = variances.flatten(-len(row_shape)).view(-1, q)
    if shape == (n,) and n > 1:
        if n == q and row_shape:
            raise ValueError(
                f"{name} of shape ({n},) is ambiguous for {n} rows of {n} values: pass "
                f"{name}[None, :] for one per column, or {name}[:, None] for one per row."
            )
        variances = variances[:, None]
    variances = torch.atleast_2d(variances)
    if variances.ndim > 2 or len(variances) not in (1, n) or variances.shape[1] not in (1, q):
        raise ValueError(
            f"{name} of shape {shape} does not broadcast to {(n, *row_shape)}. A matrix between "
            f"outputs goes in {'noise_' * (name == 'noise')}covariance."
        )
    variances = variances.expand(-1, q)
    used = observed if len(variances) == n else observed.any(0, keepdim=True)
    if (bad := used & ~((variances >= 0) & variances.isfinite())).any():
        raise ValueError(
            f"{name} is {variances[bad][0].item()} for the value at {first_index(bad)}; "
            "it must be finite and not negative."
        )
    if used.all():
        return variances
    # A gap takes its column's variance if that is constant, so that rows can share one block.
    top = variances.where(used, 0).amax(0)
    constant = ((variances == top) | ~used).all(0)
    usable = used | (~constant & (variances >= 0) & variances.isfinite())
    return variances.where(usable, top.detach())


def as_noise_covariance(value: ArrayLike, n: int, d: int) -> Tensor:
    """(n, d, d), or (1, d, d) if rows share it."""
    blocks = as_covariance(value, "noise_covariance", batched=True)
    if blocks.shape not in ((d, d), (n, d, d)):
        raise ValueError(
            f"noise_covariance must have shape {(d, d)} or {(n, d, d)}, not {tuple(blocks.shape)}."
        )
    return blocks[None] if blocks.ndim == 2 else blocks


@torch.enable_grad()  # the layout depends on what needs a gradient, which must not vary
def concatenate(parts: Sequence[Observations], *, ragged: bool = False) -> Observations:
    """All rows of `parts`. Narrower y are padded with gaps, and narrower `ragged` x with zeros."""
    first = parts[0]
    for part in parts[1:]:
        if (part.x.shape[1] != first.x.shape[1] and not ragged) or part.d != first.d:
            raise ValueError(
                f"The new x and y have {part.x.shape[1]} input columns and {part.d} outputs, "
                f"but the earlier ones have {first.x.shape[1]} and {first.d}."
            )
    parts = [part for part in parts if len(part)] or [first]
    if len(parts) == 1:
        return parts[0]
    parts = [part.map(lambda tensor: tensor.to(first.x.device)) for part in parts]
    q, d = max(part.values.shape[1] for part in parts), first.d
    result = parts[0].map(lambda tensor: tensor)
    result.x = torch.cat(same_width([part.x for part in parts]))
    y = torch.cat([pad(p.values, (0, q - p.values.shape[1]), value=torch.nan) for p in parts])
    result.y = y[:, 0] if first.y.ndim == 1 and q == 1 else y
    if any(part.directions is not None for part in parts):
        result._shape = tuple(result.y.shape[1:])
        plain = identity(d, first.x)
        each = [plain.expand(len(p), d, d) if p.directions is None else p.directions for p in parts]
        result.directions = torch.cat([pad(a, (0, 0, 0, q - a.shape[1])) for a in each])
    sizes = [len(part) for part in parts]
    noises = [
        p.noise
        if p.noise is None or p.noise.shape[1] == q
        else pad(p.noise, (0, q - p.noise.shape[1]))
        for p in parts
    ]
    result.noise = _stack_rows(noises, sizes)
    for name in "noise_covariance", "settings", "sites":
        setattr(result, name, _stack_rows([getattr(part, name) for part in parts], sizes))
    result.sources = _merge_sources(parts)
    return result


def _stack_rows(blocks: list[Tensor | None], sizes: list[int]) -> Tensor | None:
    given = [block for block in blocks if block is not None]
    if not given:
        return None
    first = given[0]
    if (
        len(given) == len(blocks)
        and len(first) == 1 < max(sizes)
        and all(_same(first, b) for b in given)
    ):
        return first
    filled = (torch.zeros_like(first[:1]) if block is None else block for block in blocks)
    return torch.cat([b.expand(n, *b.shape[1:]) for b, n in zip(filled, sizes, strict=True)])


def _same(a: Tensor, b: Tensor) -> bool:
    """Equal, with gradients that go to the same place."""
    tracked = a.requires_grad or b.requires_grad
    return (
        a.dtype == b.dtype and torch.equal(a, b) and (not tracked or a.data_ptr() == b.data_ptr())
    )


def _merge_sources(parts: Sequence[Observations]) -> tuple[NoiseSource, ...]:
    masks: dict[nn.Module, Tensor] = {}
    count, start = sum(map(len, parts)), 0
    for part in parts:
        for module, rows in part.sources:
            mask = masks.setdefault(module, part.x.new_zeros(count, dtype=torch.bool))
            mask[start : start + len(part)] = True if rows is None else rows
        start += len(part)
    return tuple(NoiseSource(m, None if rows.all() else rows) for m, rows in masks.items())


def observations_of(
    x: ArrayLike | Observations,
    y: ArrayLike | None,
    kernel: Kernel | None,
    **options: ArrayLike | None,
) -> Observations:
    """The data arguments of `fit` and `update`."""
    if not isinstance(x, Observations):
        if y is None:
            raise TypeError("y is needed, unless x is an opgp.Observations.")
        return Observations(
            x if kernel is None else as_operator_kernel(kernel).encode(x), y, **options
        )
    if given := [name for name, value in {"y": y, **options}.items() if value is not None]:
        raise TypeError(f"x is an Observations, so {given[0]} belongs inside it.")
    return x
