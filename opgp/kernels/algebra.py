"""The base class of operator-valued kernels, and the kernels that its operations return."""

from collections.abc import Callable
from numbers import Real
from typing import Any, get_args

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import (
    ArrayLike,
    as_inputs,
    as_tensor,
    deviations,
    pack,
    require_finite,
    unpack,
    with_precision,
)
from .._utils.devices import follow
from .._utils.modules import apply_to_points
from ..linalg.matrices import sandwich
from .base import BlockKernel, Scaling
from .covariance import Covariance
from .scalar import active, lower_scalar
from .start import start_scalar
from .symbolic import Lowered, modulated


class OperatorKernel(BlockKernel):
    """A kernel whose value K(s, t) is a (d, d) matrix, with K(s, t) = K(t, s)*.

    To write one, subclass this and define `blocks`. Kernels combine as `k1 + k2`, `k1 - k2`,
    `2.0 * k`, `k * scalar_kernel`, `k.congruence(T)` and `k.warp(module)`, sharing parameters.

    Calling a kernel follows GPyTorch's contract, and gives a lazy real (nd, md) matrix. For a
    complex kernel that is the (2nd, 2md) covariance of the real and imaginary parts.

    Args:
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Examples:
        >>> from opgp import kernels
        >>> class Twins(kernels.OperatorKernel):
        ...     def blocks(self, x1, x2):
        ...         return (x1 @ x2.T)[..., None, None] * x1.new_ones(2, 2)
        >>> Twins().gram([1.0, 2.0, 3.0]).shape
        torch.Size([6, 6])
    """

    def __add__(self, other: Any) -> "OperatorKernel":
        if not isinstance(other, OperatorKernel):
            raise TypeError(
                f"Cannot add {type(other).__name__} to an operator-valued kernel; give a scalar "
                "kernel a coupling first, as in kernels.Separable(kernel, coupling)."
            )
        if isinstance(other, Signed):
            return other + self
        return Sum(*summands(self), *summands(other))

    def __radd__(self, other: Any) -> "OperatorKernel":
        return self if isinstance(other, int) and other == 0 else self + other  # for sum()

    def __sub__(self, other: Any) -> "Signed":
        if not isinstance(other, OperatorKernel):
            return NotImplemented
        if isinstance(other, Signed):
            return Signed(other.negative, other.positive) + self
        return Signed(self, other)

    def __mul__(self, other: Any) -> "OperatorKernel":
        if isinstance(other, Kernel):
            return Modulated(self, other)
        return Scaled(self, other) if isinstance(other, Real | Tensor) else NotImplemented

    def __rmul__(self, other: Any) -> "OperatorKernel":
        return self.__mul__(other)

    def congruence(self, transform: ArrayLike) -> "OperatorKernel":
        """The kernel of T* f.

        Args:
            transform: T, (d, e). If it is an `nn.Parameter`, the new kernel learns it, as a
                parameter of its own.

        Returns:
            The kernel T* K(s, t) T, with e outputs.

        Raises:
            ValueError: if T is not a finite matrix.
        """
        return Congruence(self, transform)

    def warp(self, function: Callable[[Tensor], Tensor]) -> "OperatorKernel":
        """The kernel of f(g(s)).

        Args:
            function: g, from points (n, p) to (n, p'). If it is an `nn.Module`, its weights train
                with the kernel.

        Returns:
            The kernel K(g(s), g(t)).
        """
        return Warped(self, function)

    def start(self, x: Tensor, covariance: Tensor) -> "OperatorKernel":
        """Sets, in place, the parameters that are still as constructed. `fit` calls it.

        Args:
            x: the training points, cut to `active_dims`.
            covariance: (d, d), what K(s, s) should roughly be.

        Returns:
            The kernel to train: this one, or this one in the units of the outputs.
        """
        start_scalar(self, x, selected=True)
        for child in (part for part in self.children() if isinstance(part, Kernel)):
            if child.ard_num_dims in (None, active(child, x)[0].shape[1]):
                start_scalar(child, x)
        couplings = [part for part in self.modules() if isinstance(part, Covariance)]
        for coupling in couplings:
            if coupling.is_untouched and coupling.d == len(covariance):
                coupling.approximate(covariance / len(couplings))
        if couplings or self.output_scaling == "none":
            return self
        scales = deviations(covariance)
        if self.output_scaling != "each":
            scales = scales.square().mean().sqrt().expand(len(scales))
        return InUnits(self, torch.diag(scales))

    def inspect(self, x: Tensor, y: Tensor) -> None:
        """Lets the kernel see the data. It does nothing unless it is overridden.

        `fit` calls it before `start`, unless the data mix the outputs or the kernel holds a warp.

        Args:
            x: the training points, (n, p).
            y: the values less their mean, (n, d), with NaN for gaps.
        """

    def scanned(self) -> list[Tensor]:
        """Names the parameters that `fit` should try at several scales.

        Returns:
            Raw positive parameters that are lengths. By default there are none.
        """
        return []

    def started(self, x: Tensor, covariance: Tensor) -> "OperatorKernel":
        """`start`, for inputs with all their columns."""
        return self.start(active(self, x)[0], covariance)


def require_scalar(kernel: Any, name: str) -> None:
    if not isinstance(kernel, Kernel) or any(isinstance(k, BlockKernel) for k in kernel.modules()):
        raise TypeError(
            f"{name} must be a scalar GPyTorch kernel such as MaternKernel(), "
            f"not {type(kernel).__name__}."
        )


def summands(kernel: OperatorKernel) -> list[OperatorKernel]:
    return kernel.kernels if isinstance(kernel, Sum) and kernel.active_dims is None else [kernel]


def scaling_of_parts(kernel: nn.Module) -> Scaling:
    """The freest among the outermost kernels inside it: a sum may shift as any summand may."""
    scalings = (
        part.output_scaling if isinstance(part, OperatorKernel) else scaling_of_parts(part)
        for part in kernel.children()
    )
    return min(scalings, key=get_args(Scaling).index, default="none")


def latent_covariance(mixing: Tensor, covariance: Tensor) -> Tensor:
    """A start for the covariance of f, from that of mixing · f. It is kept clear of singular."""
    inner = sandwich(torch.linalg.pinv(mixing), covariance)
    return 0.9 * inner + 0.1 * torch.diag(deviations(inner).square())


def _alike(terms: Lowered) -> Lowered:
    if len(sizes := {term.shape[1] for term in terms}) > 1:
        raise ValueError(f"Kernels with {sorted(sizes)} outputs cannot be added.")
    return terms


class Sum(OperatorKernel):
    """K1 + K2 + ... A sum of `Separable`s is the linear model of coregionalization.

    `k1 + k2` makes one. Evaluating it raises `ValueError` if the numbers of outputs differ.

    Args:
        *kernels: operator-valued kernels with the same number of outputs.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> (kernel + kernel).blocks([0.0], [0.0])[0, 0].tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """

    def __init__(self, *kernels: OperatorKernel, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not kernels:
            raise ValueError("A Sum needs at least one kernel.")
        for position, kernel in enumerate(kernels):
            self.add_module(str(position), kernel)

    @property
    def kernels(self) -> list[OperatorKernel]:
        """The summands, in order."""
        return list(self._modules.values())

    @property
    def output_scaling(self) -> Scaling:
        return scaling_of_parts(self)

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        return _alike(tuple(term for kernel in self.kernels for term in kernel.lower(x1, x2)))

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        """Low-rank terms take successive principal components, so that they start apart.

        Args:
            x: the training points, (n, p), cut to `active_dims`.
            covariance: (d, d), what K(s, s) should roughly be. The summands share it equally.

        Returns:
            This kernel.
        """
        used = 0
        for name, kernel in self._modules.items():
            coupling: Any = getattr(kernel, "coupling", None)
            is_low_rank = isinstance(coupling, Covariance) and coupling.rank < coupling.d
            if is_low_rank and coupling.is_untouched:
                coupling.approximate(covariance, skip=used)
                used += coupling.rank
            self._modules[name] = kernel.started(x, covariance / len(self._modules))
        return self


class Signed(OperatorKernel):
    """K1 - K2. It has blocks and a Gram operator, and no process; see `dilation.realize`.

    Its algebra keeps `positive` and `negative` apart.

    Args:
        positive: K1.
        negative: K2, with as many outputs.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> (kernel - 3 * kernel).blocks([0.0], [0.0])[0, 0, 0, 0].item()
        -2.0
    """

    def __init__(self, positive: OperatorKernel, negative: OperatorKernel) -> None:
        super().__init__()
        self.positive, self.negative = positive, negative

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        minus = (term.scale(x1.new_tensor(-1)) for term in self.negative.lower(x1, x2))
        return _alike((*self.positive.lower(x1, x2), *minus))

    def __neg__(self) -> "Signed":
        return Signed(self.negative, self.positive)

    def __add__(self, other: Any) -> "Signed":
        if isinstance(other, Signed):
            return Signed(self.positive + other.positive, self.negative + other.negative)
        return Signed(self.positive + other, self.negative)

    def __sub__(self, other: Any) -> "Signed":
        if isinstance(other, Signed):
            return self + -other
        return Signed(self.positive, self.negative + other)

    def __mul__(self, other: Any) -> "Signed":
        if isinstance(other, Real | Tensor) and other < 0:
            return -self * -other
        return Signed(self.positive * other, self.negative * other)

    def congruence(self, transform: ArrayLike) -> "Signed":
        return Signed(self.positive.congruence(transform), self.negative.congruence(transform))

    def warp(self, function: Callable[[Tensor], Tensor]) -> "Signed":
        return Signed(self.positive.warp(function), self.negative.warp(function))


class _Derived(OperatorKernel):
    def __init__(self, kernel: OperatorKernel) -> None:
        super().__init__()
        self.kernel = kernel

    @property
    def output_scaling(self) -> Scaling:
        return self.kernel.output_scaling

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        self.kernel = self.kernel.started(x, covariance)
        return self


class Scaled(_Derived):
    """c · K, for a fixed c ≥ 0. To learn c, use `gpytorch.kernels.ScaleKernel`.

    Args:
        kernel: K, an operator-valued kernel with d outputs.
        factor: c. `c * kernel` makes the same kernel.

    Raises:
        ValueError: if c is not one finite real number ≥ 0.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> kernels.Scaled(kernel, 3.0).blocks([0.0], [0.0])[0, 0].tolist()
        [[3.0, 0.0], [0.0, 3.0]]
    """

    def __init__(self, kernel: OperatorKernel, factor: ArrayLike) -> None:
        super().__init__(kernel)
        factor = as_tensor(factor, "factor")
        if factor.numel() != 1 or factor.is_complex() or not 0 <= factor < torch.inf:
            raise ValueError(f"A kernel's factor must be one number ≥ 0, not {factor.tolist()}.")
        self.register_buffer("factor", factor.reshape(()))

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        return tuple(term.scale(self.factor.to(x1)) for term in self.kernel.lower(x1, x2))

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        return super().start(x, covariance / (self.factor.item() or 1))


class Modulated(_Derived):
    """k(s, t) · K(s, t), for a scalar kernel k.

    Args:
        kernel: K, an operator-valued kernel with d outputs.
        scalar_kernel: k. `kernel * scalar_kernel` makes the same kernel.

    Raises:
        TypeError: if k is not a scalar GPyTorch kernel.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import MaternKernel, RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> type(kernel * MaternKernel()).__name__
        'Modulated'
    """

    def __init__(self, kernel: OperatorKernel, scalar_kernel: Kernel) -> None:
        super().__init__(kernel)
        require_scalar(scalar_kernel, "A factor of an operator-valued kernel")
        self.scalar_kernel = scalar_kernel

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        return modulated(self.kernel.lower(x1, x2), lower_scalar(self.scalar_kernel, x1, x2))

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        start_scalar(self.scalar_kernel, x)
        return super().start(x, covariance)


class Congruence(_Derived):
    """T* K T, the kernel of T* f. `kernel.congruence(T)` makes one.

    Args:
        kernel: K, an operator-valued kernel with d outputs.
        transform: T, (d, e), real or complex. If it is an `nn.Parameter`, this kernel learns it, as
            a parameter of its own.

    Raises:
        ValueError: if T is not a finite matrix, or, on evaluation, does not have d rows.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> kernels.Congruence(kernel, [[3.0], [4.0]]).blocks([0.0], [0.0]).item()
        25.0
    """

    def __init__(self, kernel: OperatorKernel, transform: ArrayLike) -> None:
        super().__init__(kernel)
        matrix = as_tensor(transform, "transform")
        if matrix.ndim != 2:
            raise ValueError(f"transform must be a (d, e) matrix, not {tuple(matrix.shape)}.")
        require_finite(matrix, "transform", "it must be finite")
        if isinstance(matrix, torch.nn.Parameter):
            self.raw_transform = torch.nn.Parameter(pack(matrix.detach()))
        else:
            self.register_buffer("raw_transform", pack(matrix))

    @property
    def transform(self) -> Tensor:
        """The matrix T, (d, e)."""
        return unpack(self.raw_transform)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """T at a given precision.

        Args:
            dtype: a type of that precision.

        Returns:
            T, (d, e), which stays real or complex.
        """
        return with_precision(self.transform, dtype)

    @property
    def output_shape(self) -> tuple[int, ...] | None:
        return (self.transform.shape[1],)

    @property
    def output_scaling(self) -> Scaling:
        return "none"  # T says what the outputs are

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        terms, left = self.kernel.lower(x1, x2), self.matrix(x1.dtype).to(x1.device).mH
        if left.shape[1] != terms[0].shape[1]:
            raise ValueError(
                f"transform has {left.shape[1]} rows, but the kernel {terms[0].shape[1]} outputs."
            )
        return tuple(term.congruence(left, left) for term in terms)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        return super().start(x, latent_covariance(self.transform.mH, covariance))


class InUnits(Congruence):
    """A kernel of unit size times the outputs' deviations, as its `output_scaling` permits."""

    @property
    def output_scaling(self) -> Scaling:
        return self.kernel.output_scaling

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        return self


class Warped(_Derived):
    """K(g(s), g(t)), where g maps (n, p) to (n, p').

    Args:
        kernel: K, an operator-valued kernel with d outputs.
        function: g. If it is an `nn.Module`, its weights train with the kernel.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> kernels.Warped(kernel, torch.abs).blocks([-1.0], [1.0])[0, 0].tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(self, kernel: OperatorKernel, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(kernel)
        self.function = function

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        return follow(as_inputs(x, name, batched=batched), self)

    def features(self, x: Tensor) -> Tensor:
        """Applies g.

        Args:
            x: points, (..., n, p).

        Returns:
            The points that the inner kernel sees, (..., n, p').
        """
        values = apply_to_points(self.function, x)
        return values[..., None] if values.ndim < x.ndim else values

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        left = self.features(x1)
        return self.kernel.lower(left, left if x2 is x1 else self.features(x2))

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        return super().start(self.features(x), covariance)
