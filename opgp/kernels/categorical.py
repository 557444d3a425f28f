"""Kernels on points of which some columns hold the codes of unordered levels."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch import kernels as stock
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import as_indices
from .algebra import Congruence, Modulated, OperatorKernel, Scaled, Sum, require_scalar
from .mixing import OrthogonalMixing
from .own import OwnKernels
from .parameters import Constrained, add_parameter
from .scalar import lower_scalar
from .separable import Separable
from .start import assign, is_untouched, start_scalar
from .stock import Stock, is_scalar


class Categorical(Kernel):
    """A scalar kernel on points whose `columns` hold codes, which are only compared for equality.

    It is `base_kernel` on the other columns, times ℓ² / (1 + ℓ²) for each of `columns` in which the
    two points differ, plus v for each in which they agree. The lengthscale ℓ says how much of its
    shape the function keeps from level to level, and v is the variance of each level's own offset.
    So all levels are equally unlike, and a code that the data lack is one more level. The cost does
    not depend on the number of levels.

    `fit` applies it to the [categorical columns](tables.md#categories) of a table.

    Args:
        base_kernel: any scalar kernel. It sees the number 1 in `columns`. If it has a lengthscale
            for each column, those of `columns` serve as ℓ, and otherwise ℓ is a new parameter.
        columns: the positions of the codes, among the `active_dims` of `base_kernel` if it has any.
        **kwargs: options of `gpytorch.kernels.Kernel`. As a `ScaleKernel` does, it takes over the
            `active_dims` of `base_kernel`.

    Attributes:
        offset_variance: v for each of `columns`.

    Raises:
        TypeError: if `base_kernel` is not a scalar GPyTorch kernel.
        ValueError: if `columns` are not one or more distinct positions, or, on evaluation, if the
            points lack one of them.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Categorical(RBFKernel(), columns=[1])
        >>> kernel.level_lengthscale, kernel.offset_variance = 1.0, 2.0
        >>> x = torch.tensor([[0.5, 0.0], [0.5, 1.0], [0.5, 7.0]])
        >>> kernel(x).to_dense()[0].tolist()
        [3.0, 0.5, 0.5]
    """

    offset_variance = Constrained()

    def __init__(self, base_kernel: Kernel, columns: Sequence[int], **kwargs: Any) -> None:
        require_scalar(base_kernel, "base_kernel")
        if base_kernel.active_dims is not None:
            kwargs["active_dims"] = base_kernel.active_dims
        super().__init__(**{"batch_shape": base_kernel.batch_shape, **kwargs})
        self.base_kernel = base_kernel
        self.columns = as_indices(columns, "columns").flatten().tolist()
        if not 0 < len(set(self.columns)) == len(self.columns):
            raise ValueError(f"columns must be one or more distinct positions, not {self.columns}.")
        add_parameter(self, "offset_variance", *self.batch_shape, len(self.columns))
        if not (base_kernel.has_lengthscale and base_kernel.ard_num_dims):
            add_parameter(self, "level_lengthscale", *self.batch_shape, len(self.columns))
        self.to(next(self.base_kernel.parameters(), self.raw_offset_variance))

    @property
    def lengthscale(self) -> Tensor | None:
        """That of `base_kernel`."""
        return self.base_kernel.lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Tensor) -> None:
        self.base_kernel.lengthscale = value

    @property
    def level_lengthscale(self) -> Tensor:
        """ℓ for each of `columns`. The larger it is, the more alike the levels are."""
        if not hasattr(self, "raw_level_lengthscale"):
            return self.base_kernel.lengthscale[..., 0, self.columns]
        return self.raw_level_lengthscale_constraint.transform(self.raw_level_lengthscale)

    @level_lengthscale.setter
    def level_lengthscale(self, value: Tensor) -> None:
        if hasattr(self, "raw_level_lengthscale"):
            assign(self, "raw_level_lengthscale", torch.as_tensor(value, dtype=torch.float64))
        else:
            lengths = self.base_kernel.lengthscale.detach().clone()
            lengths[..., 0, self.columns] = torch.as_tensor(value).to(lengths)
            self.lengthscale = lengths

    def without_codes(self, x: Tensor) -> Tensor:
        """The points as `base_kernel` sees them.

        Args:
            x: points, (..., p), cut to `active_dims`.

        Returns:
            A copy with 1 in `columns`.

        Raises:
            ValueError: if x lacks one of `columns`.
        """
        if max(self.columns) >= x.shape[-1]:
            raise ValueError(f"x has {x.shape[-1]} columns, but the codes are in {self.columns}.")
        return x.index_fill(-1, torch.tensor(self.columns, device=x.device), 1)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor:
        if last_dim_is_batch:
            raise NotImplementedError("Categorical has no last_dim_is_batch form.")
        if diag:  # each point becomes a batch element, ahead of the other batch axes
            shape = torch.broadcast_shapes(x1.shape, x2.shape, (*self.batch_shape, 1, 1))
            x1, x2 = (x.expand(shape).movedim(-2, 0)[..., None, :] for x in (x1, x2))
            return self.forward(x1, x2)[..., 0, 0].movedim(0, -1)
        left = self.without_codes(x1)
        right = left if x2 is x1 else self.without_codes(x2)
        values = lower_scalar(self.base_kernel, left, right, selected=True).matrix
        # Unlike an exponential, this keeps a gradient where the lengthscale is far too short.
        correlations = (2 * self.level_lengthscale.to(x1).log()).sigmoid()
        offsets = x1.new_zeros(())
        for i, column in enumerate(self.columns):
            differ = x1[..., :, None, column] != x2[..., None, :, column]
            values = values * correlations[..., i, None, None].where(differ, 1)
            offsets = offsets + self.offset_variance[..., i, None, None].to(x1).where(~differ, 0)
        return values + offsets

    def start_from_points(self, x: Tensor) -> None:
        """Sets the lengthscales that are still as constructed, whatever the codes.

        Args:
            x: the training points, (n, p), cut to `active_dims`.
        """
        start_scalar(self.base_kernel, self.without_codes(x), selected=True)
        if hasattr(self, "raw_level_lengthscale") and is_untouched(self.raw_level_lengthscale):
            self.level_lengthscale = x.new_tensor(len(self.columns) ** 0.5)


_COMBINATIONS = (
    *(stock.AdditiveKernel, stock.ProductKernel, stock.ScaleKernel),
    *(stock.MultitaskKernel, stock.LCMKernel, nn.ModuleList),
    *(Separable, Sum, Scaled, Modulated, Congruence, Stock, OrthogonalMixing, OwnKernels),
)
"""They hand their points to their parts as they are."""


def with_categories(kernel: Any, names: Sequence[str | None], *, selected: bool = False) -> Any:
    """`kernel`, with each scalar kernel in it that sees codes made `Categorical`, in place.

    Args:
        names: for each column of the points, its name if it holds codes, and else None.
        selected: whether those are already cut to the kernel's `active_dims`.
    """
    if not any(names):
        return kernel
    if not selected and (dims := getattr(kernel, "active_dims", None)) is not None:
        if dims.max() >= len(names):
            raise ValueError(f"active_dims are {dims.tolist()}, but x has {len(names)} columns.")
        names = [names[i] for i in dims.tolist()]
    done: list[int] = []
    inner = kernel
    while isinstance(inner, Categorical):
        done, inner = [*done, *inner.columns], inner.base_kernel
    columns = [i for i, name in enumerate(names) if name and i not in done]
    if not columns or isinstance(kernel, stock.ConstantKernel):
        return kernel
    if isinstance(kernel, _COMBINATIONS):
        for key, part in list(kernel._modules.items()):
            if isinstance(part, Kernel | nn.ModuleList) and key != "task_covar_module":
                taken_over = isinstance(kernel, stock.ScaleKernel)
                kernel._modules[key] = with_categories(part, names, selected=taken_over)
        return kernel
    if isinstance(kernel, OperatorKernel) or not is_scalar(kernel, torch.ones(1, len(names))):
        raise ValueError(
            f"{type(kernel).__name__} would read the levels of the categorical column "
            f"{names[columns[0]]!r} as numbers. Give it active_dims without that column, and "
            "multiply it by a scalar kernel on that column."
        )
    return Categorical(kernel, columns)
