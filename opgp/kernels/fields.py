"""Kernels of the derivatives of a scalar process: vector fields, and values with gradients."""

import math
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

from ..linalg.matrices import diagonal, identity
from ..linalg.terms import DenseTerm, Terms
from .algebra import OperatorKernel, Sum
from .base import Scaling
from .profiles import decay, power
from .start import assign, is_untouched, start_scalar


class _Derivatives(NamedTuple):
    """With u = (s - t)/ℓ²: ∂k/∂t = slope · u, and ∂²k/∂s∂t = slope · diag(1/ℓ²) - bend · u uᵀ."""

    value: Tensor  # (..., n, m)
    slope: Tensor
    bend: Tensor
    u: Tensor  # (p, ..., n, m)
    precision: Tensor  # 1/ℓ², (p, 1, ..., 1)

    def blocks(self, outer: Tensor, entries: Tensor) -> Tensor:
        """outer · u uᵀ + diag(entries), as (p, p, ..., n, m), where each plane is contiguous."""
        p = len(self.u)
        unit = identity(p, self.u).view(p, p, *self.precision.shape[1:])
        return torch.addcmul((self.u * outer)[:, None] * self.u, unit, entries)

    def hessian(self) -> Tensor:
        return self.blocks(-self.bend, self.slope * self.precision)


def _term(planes: Tensor) -> Terms:
    return (DenseTerm(planes.movedim((0, 1), (-3, -1))),)


class _Differentiated(OperatorKernel):
    """`potential` is an RBF, Matérn-3/2 or Matérn-5/2 kernel, alone or in a `ScaleKernel`."""

    output_scaling: Scaling = "field"

    def __init__(self, potential: Kernel | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._is_default = potential is None
        potential = RBFKernel() if potential is None else potential
        base = potential.base_kernel if type(potential) is ScaleKernel else potential
        smooth = type(base) is RBFKernel or (type(base) is MaternKernel and base.nu > 1)
        if not smooth or base.active_dims is not None or potential.batch_shape:
            raise ValueError(
                "potential must be a differentiable RBFKernel or MaternKernel (nu=1.5 or 2.5), "
                "perhaps in a ScaleKernel, without active_dims or a batch."
            )
        self.potential = potential

    @property
    def _base(self) -> Kernel:
        return getattr(self.potential, "base_kernel", self.potential)

    def _derivatives(self, x1: Tensor, x2: Tensor) -> _Derivatives:
        base, p = self._base, x1.shape[-1]
        if base.ard_num_dims not in (None, p):
            raise ValueError(
                f"x has {p} columns, but the kernel has ard_num_dims={base.ard_num_dims}."
            )
        self.require_room(x1, x2, (p + 1) ** 2)
        precision = base.lengthscale.to(x1)[0].expand(p) ** -2
        size = self.potential.outputscale.to(x1) if base is not self.potential else 1.0
        lag = (x1[..., :, :, None] - x2.mT[..., None, :, :]).movedim(-2, 0).contiguous()
        precision = precision.view(p, *[1] * (lag.ndim - 1))
        u = lag * precision
        squares = (u * lag).sum(0)
        if (nu := getattr(base, "nu", math.inf)) == math.inf:
            value = size * decay(squares / 2)
            return _Derivatives(value, value, value, u, precision)
        z = power(2 * nu * squares, 0.5)
        e = size * decay(z)
        if nu == 1.5:
            return _Derivatives((1 + z) * e, 3 * e, 9 * e / z.masked_fill(z == 0, 1), u, precision)
        linear = (1 + z) * e
        return _Derivatives(linear + z.square() * e / 3, 5 / 3 * linear, 25 / 3 * e, u, precision)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if type(self.potential) is not ScaleKernel:
            self.potential = ScaleKernel(self.potential).to(x)
        start_scalar(self._base, x)
        if is_untouched(self.potential.raw_outputscale):
            now = self.structure(x[:1], x[:1])[0].diagonal()[0] / self.potential.outputscale
            ratios = diagonal(covariance).real / now
            assign(self.potential, "raw_outputscale", ratios[now > 0].median())
        return self


class CurlFree(_Differentiated):
    """The gradient of a scalar potential: p outputs for p input columns.

    Args:
        potential: the scalar kernel: an `RBFKernel`, or a `MaternKernel` with nu=1.5 or 2.5, alone
            or in a `ScaleKernel`. By default it is an RBF.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `potential` is another kernel, or has `active_dims` or a batch shape.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import MaternKernel
        >>> from opgp import kernels
        >>> kernel = kernels.CurlFree(MaternKernel(2.5))
        >>> kernel.blocks(torch.rand(3, 2), torch.rand(1, 2)).shape
        torch.Size([3, 1, 2, 2])
    """

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        return _term(self._derivatives(x1, x2).hessian())


class DivergenceFree(_Differentiated):
    """tr(H) I - H, for the curl-free kernel H. In the plane `potential` is the stream's.

    It has p outputs for p input columns. Evaluating it raises `ValueError` if p is 1.

    Args:
        potential: the scalar kernel: an `RBFKernel`, or a `MaternKernel` with nu=1.5 or 2.5, alone
            or in a `ScaleKernel`. By default it is an RBF.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `potential` is another kernel, or has `active_dims` or a batch shape.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernel = kernels.DivergenceFree()
        >>> kernel.blocks(torch.rand(3, 2), torch.rand(1, 2)).shape
        torch.Size([3, 1, 2, 2])
    """

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        if x1.shape[-1] < 2:
            raise ValueError("A divergence-free field needs at least two columns in x.")
        found = self._derivatives(x1, x2)
        others = found.slope * (found.precision.sum() - found.precision)
        return _term(found.blocks(found.bend, others - found.bend * found.u.square().sum(0)))


class Helmholtz(Sum):
    """A curl-free plus a divergence-free field, which are its two `kernels`.

    Args:
        potential: the scalar kernel of the curl-free part, as for `CurlFree`.
        stream: that of the divergence-free part, as for `DivergenceFree`.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if either is not a kernel that those take.

    Examples:
        >>> from opgp import kernels
        >>> [type(part).__name__ for part in kernels.Helmholtz().kernels]
        ['CurlFree', 'DivergenceFree']
    """

    def __init__(
        self, potential: Kernel | None = None, stream: Kernel | None = None, **kwargs: Any
    ) -> None:
        super().__init__(CurlFree(potential), DivergenceFree(stream), **kwargs)


class WithGradients(_Differentiated):
    """A scalar process and its gradient: 1 + p outputs, the value first.

    Args:
        potential: the scalar kernel: an `RBFKernel`, or a `MaternKernel` with nu=1.5 or 2.5, alone
            or in a `ScaleKernel`. By default it is an RBF.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `potential` is another kernel, or has `active_dims` or a batch shape.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernel = kernels.WithGradients()
        >>> kernel.blocks(torch.rand(3, 2), torch.rand(1, 2)).shape
        torch.Size([3, 1, 3, 3])
    """

    output_scaling: Scaling = "value"

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        found = self._derivatives(x1, x2)
        first = found.u * found.slope
        top = torch.cat([found.value[None], first])
        rest = torch.cat([-first[:, None], found.hessian()], 1)
        return _term(torch.cat([top[None], rest]))

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if self._is_default and is_untouched(self._base.raw_lengthscale):
            self.potential = RBFKernel(ard_num_dims=x.shape[1]).to(x)  # columns may differ in units
        return super().start(x, covariance)
