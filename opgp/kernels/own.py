"""Kernels under which each output has a process of its own, beside anything that it shares."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor, nn

from .._utils.arrays import as_indices, deviations, unpack, with_precision
from ..linalg.matrices import identity, sandwich
from .algebra import OperatorKernel, Sum, require_scalar
from .base import Scaling
from .covariance import Coupling, Covariance
from .scalar import lower_scalar
from .separable import Separable
from .start import start_scalar
from .symbolic import Lowered, SymbolicTerm


class OwnKernels(OperatorKernel):
    """Independent outputs, each with a kernel of its own: K = diag(k_1, ..., k_d).

    `fit` gives each kernel a size, and learns uncorrelated noise. Each output is then one scalar
    problem, with any gaps.

    Args:
        latents: the d scalar kernels.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Attributes:
        units: (d,), the deviations of the outputs, which multiply the latent processes.

    Raises:
        TypeError: if one of `latents` is not a scalar GPyTorch kernel.
        ValueError: if there is none.

    Examples:
        >>> from gpytorch.kernels import MaternKernel, RBFKernel
        >>> from opgp import kernels
        >>> kernels.OwnKernels([MaternKernel(0.5), RBFKernel()]).blocks([0.0], [0.0])[0, 0].tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    output_scaling: Scaling = "each"
    units: Tensor

    def __init__(self, latents: Sequence[Kernel], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not len(latents):
            raise ValueError("latents must hold a kernel for each output, but is empty.")
        for latent in latents:
            require_scalar(latent, "Each of latents")
        self.latents, self.d = nn.ModuleList(latents), len(latents)
        self.register_buffer("units", torch.ones(self.d))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.d,)

    def _columns(self, dtype: torch.dtype) -> Tensor:
        return self.units.to(dtype).diag()

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        pairs = zip(self.latents, self._columns(x1.dtype).to(x1.device).T, strict=True)
        return tuple(
            SymbolicTerm.of(lower_scalar(k, x1, x2), torch.outer(h, h.conj())) for k, h in pairs
        )

    def noise(self) -> Coupling:
        """The form of noise that `fit` learns beside this kernel.

        Returns:
            A new coupling.
        """
        return Covariance(self.d, diagonal=True)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if (self.units == 1).all():
            self.units.copy_(deviations(covariance))
        for i, latent in enumerate(self.latents):
            if not any(isinstance(part, ScaleKernel) for part in latent.modules()):
                self.latents[i] = ScaleKernel(latent).to(x)
            start_scalar(self.latents[i], x, 1.0)
        return self


class Loadings(nn.Module):
    """A learned (d, d) matrix L with a unit diagonal, which is triangular in the given `order`."""

    def __init__(self, order: Sequence[int], complex: bool = False) -> None:
        super().__init__()
        self.order, self.complex, d = as_indices(order, "order").tolist(), complex, len(order)
        if sorted(self.order) != list(range(d)):
            raise ValueError(f"order must name each output once, counting from 0, not {order}.")
        self.raw_entries = nn.Parameter(torch.zeros(d * (d - 1) // 2, 1 + complex))

    def _places(self) -> tuple[Tensor, ...]:
        order = torch.tensor(self.order, device=self.raw_entries.device)
        return order[torch.tril_indices(len(order), len(order), -1, device=order.device)].unbind()

    def forward(self, dtype: torch.dtype) -> Tensor:
        entries = with_precision(unpack(self.raw_entries), dtype)
        return identity(len(self.order), entries).index_put(self._places(), entries)

    @torch.no_grad()
    def assign(self, matrix: Tensor) -> None:
        unpacked = matrix[self._places()]
        self.raw_entries[:, 0] = unpacked.real
        if self.complex and unpacked.is_complex():
            self.raw_entries[:, 1] = unpacked.imag


class TriangularNoise(Coupling):
    """Each output's `own` noise, mixed by the `loadings` of a `Triangular` kernel."""

    units: Tensor

    def __init__(self, loadings: Loadings) -> None:
        super().__init__(len(loadings.order))
        self.loadings, self.own = loadings, Covariance(self.d, diagonal=True)
        self.register_buffer("units", torch.ones(self.d))

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.units.dtype
        units = self.units.to(dtype)
        return sandwich(units[:, None] * self.loadings(dtype) / units, self.own(dtype))

    def start(self, covariance: Tensor) -> None:
        self.own.start(covariance)


class Triangular(OwnKernels):
    """Each output is a multiple of earlier ones plus its own process, as with several fidelities.

    That is f = U L g, for independent g_j with the kernels `latents`, a learned triangular L of
    unit diagonal, and U = diag(`units`).

    Args:
        latents: for each output, the scalar kernel of its own process.
        order: the outputs from the first, such as the cheapest fidelity, to the last. By default
            the order of the columns.
        shared_noise: whether an output takes in the noise of earlier ones along with their signal.
            Complete data are then d scalar problems. Otherwise the noise is uncorrelated, and the
            solver dense.
        complex: whether L is complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        TypeError: if one of `latents` is not a scalar GPyTorch kernel.
        ValueError: if `order` does not name each output once.

    Examples:
        >>> from gpytorch.kernels import MaternKernel, RBFKernel
        >>> from opgp import kernels
        >>> kernels.Triangular([RBFKernel(), MaternKernel()]).mixing.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        latents: Sequence[Kernel],
        *,
        order: Sequence[int] | None = None,
        shared_noise: bool = False,
        complex: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(latents, **kwargs)
        if order is not None and len(order) != self.d:
            raise ValueError(f"order names {len(order)} outputs, but there are {self.d} latents.")
        self.loadings = Loadings(list(range(self.d)) if order is None else order, complex)
        self.shared_noise = shared_noise

    @property
    def mixing(self) -> Tensor:
        """(d, d): how much of each output's own process, in its units, each output holds."""
        return self._columns(self.units.dtype) / self.units

    def _columns(self, dtype: torch.dtype) -> Tensor:
        return self.units.to(dtype)[:, None] * self.loadings(dtype)

    def noise(self) -> Coupling:
        if not self.shared_noise:
            return super().noise()
        noise = TriangularNoise(self.loadings)
        noise.units = self.units  # the same tensor, which `start` may yet fill
        return noise


class SharedPlusOwn(Sum):
    """k(s, t) B + k'(s, t) D: a process that the outputs share, and for each one of its own.

    B is a learned covariance, and D a learned diagonal. Exchange rates, say, share their daily
    moves but drift apart.

    Args:
        shared: k, a scalar kernel.
        own: k', a scalar kernel.
        d: the number of outputs.
        complex: whether B is complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        TypeError: if `shared` or `own` is not a scalar GPyTorch kernel.

    Examples:
        >>> from gpytorch.kernels import MaternKernel, RBFKernel
        >>> from opgp import kernels
        >>> shared, own = kernels.SharedPlusOwn(MaternKernel(0.5), RBFKernel(), 3).kernels
        >>> own.coupling.diagonal
        True
    """

    def __init__(
        self, shared: Kernel, own: Kernel, d: int, *, complex: bool = False, **kwargs: Any
    ) -> None:
        first = Separable(shared, Covariance(d, complex=complex))
        second = Separable(own, Covariance(d, diagonal=True))
        first.name, second.name = "shared", "own"
        super().__init__(first, second, **kwargs)
