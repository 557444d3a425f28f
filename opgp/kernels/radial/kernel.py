"""A distance and a profile make a kernel."""

from collections.abc import Callable
from itertools import product
from typing import Any, Literal, NamedTuple

import gpytorch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..._utils.arrays import ArrayLike, as_inputs, same_width, some
from ..profiles import Gaussian, Profile
from ..start import assign, is_untouched


class Verdict(NamedTuple):
    """Whether a kernel tells all probability laws apart, and by which result of the paper.

    Attributes:
        answer: "yes", "no" or "unknown".
        reason: the result that applies, or the condition that fails or is not known to hold.
    """

    answer: Literal["yes", "no", "unknown"]
    reason: str


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


class Memory:
    """The last few results of a costly function. Copies share it, and pickles drop it."""

    def __init__(self) -> None:
        self.entries: list[tuple[list[Tensor], Tensor]] = []

    def __deepcopy__(self, memo: dict) -> "Memory":
        return self

    def __reduce__(self) -> tuple:
        return Memory, ()

    def recall(self, key: list[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        """The result for the tensors of `key`, computed unless it is kept and needs no gradient."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in key):
            return compute()
        for i, (old, value) in enumerate(self.entries):
            if all(_same(a, b) for a, b in zip(old, key, strict=True)):
                self.entries.append(self.entries.pop(i))
                return value
        value = compute()
        if len(value) >= 8 and not (value.requires_grad or value.is_inference()):
            self.entries = [*self.entries[-3:], ([tensor.clone() for tensor in key], value)]
        return value


class Distance(gpytorch.Module):
    """t(s, u) = ‖E s - E u‖², for some embedding E of the points into a Hilbert space.

    A subclass defines `forward`, from rows (n, p) and (m, p) to t, (n, m), and `characteristic`.

    Examples:
        >>> import torch
        >>> from opgp.kernels import Radial, distances
        >>> class FirstColumn(distances.Distance):
        ...     def forward(self, x1, x2):
        ...         return (x1[:, :1] - x2[:, 0]).square()
        >>> Radial(FirstColumn())(torch.eye(3)).to_dense().shape
        torch.Size([3, 3])
    """

    ragged = False
    """Whether rows may differ in length, zeros at the end being padding."""

    def __init__(self) -> None:
        super().__init__()
        self._memory = Memory()

    @property
    def characteristic(self) -> Verdict:
        """Whether φ(t) tells all probability laws apart, for any profile φ."""
        return Verdict("unknown", "Proposition 5.2 needs an injective embedding")

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        """Points as the rows that `matrix` takes.

        Args:
            x: (n,) or (n, p); for a distance between measures, a list of n of them.
            name: what error messages call x.
            batched: whether an array of rows may have leading batch axes.

        Returns:
            Real rows, (n, p) or (..., n, p). Measures are packed into rows of one length.

        Raises:
            TypeError: if x is complex, or is one `Bag` or distribution in place of a list.
            ValueError: if x is not finite or has a shape that the distance does not take.
        """
        return as_inputs(x, name, batched=batched)

    def start(self, x: Tensor) -> None:
        """Sets untouched parameters from the points.

        Args:
            x: encoded rows, (n, p).
        """

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        """t between all pairs of rows. A square matrix of constants is computed once.

        Args:
            x1: encoded rows, (..., n, p).
            x2: encoded rows, (..., m, p).

        Returns:
            t, (..., n, m).
        """
        if x1.ndim > 2 or x2.ndim > 2:
            return self._batched(x1, x2)
        if x2 is not x1 and (x1.requires_grad or x2.requires_grad or not torch.equal(x1, x2)):
            return self.forward(x1, x2)
        key = [x1, *self.parameters(), *self.buffers()]
        return self._memory.recall(key, lambda: self.forward(x1, x1))

    def _batched(self, x1: Tensor, x2: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        if x1.shape[-2] == 1 and torch.equal(x1, x2):
            return x1.new_zeros(*batch, 1, 1)
        x1, x2 = x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1)
        parts = [self.forward(x1[i], x2[i]) for i in product(*map(range, batch))]
        return torch.stack(parts).unflatten(0, batch)


def typical(values: Tensor) -> Tensor:
    """The median of the positive values, or 1."""
    positive = values[values > 0]
    return positive.median() if len(positive) else values.new_ones(())


class OnDistance(Kernel):
    """A scalar GPyTorch kernel that sees its points through a `Distance`."""

    def __init__(self, distance: Distance, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(distance, Distance):
            raise TypeError(f"distance must come from opgp.kernels.distances, not {distance!r}.")
        self.distance = distance

    @property
    def ragged(self) -> bool:
        return self.distance.ragged

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        return self.distance.encode(x, name, batched=batched)

    def values(self, x1: Tensor, x2: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        if not diag:
            return self.values(x1, x2)
        x1, x2 = (x.movedim(-2, 0)[..., None, :] for x in (x1, x2))
        return self.values(x1, x2)[..., 0, 0].movedim(0, -1)

    def __call__(self, x1: ArrayLike, x2: ArrayLike | None = None, **params: Any) -> Any:
        inputs = [self.encode(x, batched=True) for x in (x1, x2) if x is not None]
        return super().__call__(*(same_width(inputs) if self.ragged else inputs), **params)


class Radial(OnDistance):
    """k(s, u) = φ(t(s, u) / lengthscale²): any distance with any profile. It is a scalar kernel.

    Args:
        distance: t, from `kernels.distances`.
        profile: φ, from `kernels.profiles`; exp(-t) by default.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `lengthscale_prior`.

    Raises:
        TypeError: if `distance` or `profile` is of another kind, or `ard_num_dims` is given.

    Examples:
        >>> from opgp.kernels import Radial, distances, profiles
        >>> kernel = Radial(distances.Hilbert(), profiles.Laplace())
        >>> kernel.lengthscale = 5.0
        >>> round(kernel([[0.0, 0.0]], [[3.0, 4.0]]).to_dense().item(), 3)
        0.368
    """

    has_lengthscale = True

    def __init__(self, distance: Distance, profile: Profile | None = None, **kwargs: Any) -> None:
        super().__init__(distance, **kwargs)
        if not isinstance(profile, Profile | None) or self.ard_num_dims is not None:
            raise TypeError(
                "profile must come from opgp.kernels.profiles; there is no ard_num_dims."
            )
        self.profile = Gaussian() if profile is None else profile

    @property
    def characteristic(self) -> Verdict:
        """Whether the kernel tells all probability laws apart, which the distance decides."""
        return self.distance.characteristic

    def values(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.profile(self.distance.matrix(x1, x2) * self.lengthscale.to(x1) ** -2)

    def start_from_points(self, x: Tensor) -> None:
        """Starts the distance, and an untouched lengthscale at the root of the median positive t.

        Args:
            x: encoded rows, (n, p), of which at most 100 set the lengthscale.
        """
        self.distance.start(x)
        if is_untouched(self.raw_lengthscale):
            few = some(x, 100)
            assign(self, "raw_lengthscale", typical(self.distance.matrix(few, few)).sqrt())


class DistanceKernel(OnDistance):
    """k(s, u) = t(s, z) + t(u, z) - t(s, u). Its MMD² is the energy distance under t.

    Args:
        distance: t, from `kernels.distances`.
        origin: z, as a batch of one point. By default the row of zeros.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        TypeError: if `distance` is of another kind.
        ValueError: if the distance is between measures and there is no `origin`.

    Examples:
        >>> from opgp.kernels import DistanceKernel, distances
        >>> kernel = DistanceKernel(distances.Lp(None, 1))
        >>> kernel([1.0, 3.0]).to_dense().tolist()
        [[2.0, 2.0], [2.0, 6.0]]
    """

    def __init__(self, distance: Distance, origin: ArrayLike | None = None, **kwargs: Any) -> None:
        super().__init__(distance, **kwargs)
        if origin is None and distance.ragged:
            raise ValueError("For measures, origin must be given, as a list of one.")
        point = None if origin is None else self.encode(origin, "origin")
        if point is not None and len(point) != 1:
            raise ValueError(f"origin must be a batch of one point, but holds {len(point)}.")
        self.register_buffer("origin", point)

    @property
    def characteristic(self) -> Verdict:
        """Whether the kernel tells all probability laws apart, which needs strong negative type."""
        unknown = Verdict("unknown", "it needs a metric of strong negative type")
        return getattr(self.distance, "strong_negative_type", unknown)

    def values(self, x1: Tensor, x2: Tensor) -> Tensor:
        origin = x1.new_zeros(1, x1.shape[-1]) if self.origin is None else self.origin.to(x1)
        if origin.shape[1] != x1.shape[-1] and not self.ragged:
            raise ValueError(f"x has {x1.shape[-1]} columns, but origin {origin.shape[1]}.")
        a, b = (
            self.distance.matrix(x.flatten(end_dim=-2), origin).view(x.shape[:-1]) for x in (x1, x2)
        )
        return a[..., :, None] + b[..., None, :] - self.distance.matrix(x1, x2)

    def start_from_points(self, x: Tensor) -> None:
        """Sets the untouched parameters of the distance from the points.

        Args:
            x: encoded rows, (n, p).
        """
        self.distance.start(x)
