"""Scalar kernels for the trend and the seasons of a series."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import arrays
from .._utils.arrays import ArrayLike, as_tensor
from .finite import FiniteKernel
from .lines import waves
from .parameters import Constrained, add_parameter
from .periodogram import HARMONICS


class Trend(FiniteKernel):
    """A level and a slope in each input: k(s, t) = (1 + z(s) · z(t) / p) / 2.

    Here z(x) = (x - centre) / spread. `fit` takes both from the training inputs, so that calendar
    years, Unix times and map coordinates need no scaling, and the variance there is 1 on average.
    The kernel has no parameter; put it in a `ScaleKernel` to learn its size.

    Args:
        centre: a number or (p,). By default the mean of the training inputs, and 0 outside `fit`.
        spread: a positive number or (p,). By default their deviation, and 1 outside `fit`.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `centre` or `spread` is not finite or has more than one axis, `spread` is not
            positive, or, on evaluation, they do not have one entry or p.

    Examples:
        >>> import numpy as np, opgp
        >>> years = np.arange(2000.0, 2020.0)
        >>> y = 3 * (years - 2000) + 0.1 * np.cos(100 * years)
        >>> round(opgp.fit(years, y, kernel=opgp.kernels.Trend()).predict([2030.0]).mean.item())
        90
    """

    name = "trend"
    centre: Tensor | None
    spread: Tensor | None

    def __init__(
        self, centre: ArrayLike | None = None, spread: ArrayLike | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        for name, given, least in ("centre", centre, -math.inf), ("spread", spread, 0):
            value = None if given is None else torch.atleast_1d(as_tensor(given, name).detach())
            if value is not None and (
                value.ndim > 1
                or value.is_complex()
                or not (value.isfinite() & (value > least)).all()
            ):
                kind = "finite" if least else "positive"
                raise ValueError(f"{name} must be a {kind} real number, or one for each column.")
            self.register_buffer(name, value)

    def start_from_points(self, x: Tensor) -> None:
        """Takes the centre and the spread from the training inputs, unless they are set.

        Args:
            x: the points, (n, p), cut to `active_dims`.
        """
        x = x.detach()
        self.centre = x[0] + (x - x[0]).mean(0) if self.centre is None else self.centre
        self.spread = arrays.spread(x) if self.spread is None else self.spread

    def features(self, x: Tensor, origin: Tensor) -> Tensor:
        p = x.shape[-1]
        for name, value in ("centre", self.centre), ("spread", self.spread):
            if value is not None and len(value) not in (1, p):
                raise ValueError(f"x has {p} columns, but the {name} of the Trend {len(value)}.")
        z = x if self.centre is None else x - self.centre.to(x)
        z = z if self.spread is None else z / self.spread.to(x)
        return nn.functional.pad(z / p**0.5, (1, 0), value=1.0) / 2**0.5

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        """A fitted state loads into a new kernel, which has no centre or spread yet."""
        for name in "centre", "spread":
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, saved.clone())
        super()._load_from_state_dict(state_dict, prefix, *args)


class Season(FiniteKernel):
    """A shape that repeats: k(s, t) = Σ_h w_h cos(2π h (s - t) / period), for h = 1, 2, ...

    The weights w_h ∝ h^(-2 · smoothness) sum to 1, so the variance is 1 and the shape has no level
    of its own. Put it in a `ScaleKernel` to learn its size, and multiply it by a Matérn kernel for
    a shape that drifts. Long series then take linear time. It acts on one input column.

    Args:
        period: where the period starts, in the units of x. By default `fit` takes it from the
            periodogram. It is learned unless you call `raw_period.requires_grad_(False)`.
        harmonics: how many there are. More allow a sharper shape, and cost more on long series.
        smoothness: where it starts. It is learned: 1 suits a shape with jumps, 2 one with corners,
            and a large value leaves one sinusoid.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `period` or `smoothness` is not positive, `harmonics` is not a whole number
            of at least 1, or, on evaluation, x has more than one column.

    Examples:
        >>> import numpy as np, opgp
        >>> days = np.arange(70.0)
        >>> y = (days % 7 >= 5) + 0.05 * np.cos(days**2)
        >>> model = opgp.fit(days, y, kernel=opgp.kernels.Season())
        >>> round(model.kernel.base_kernel.period.item(), 1)
        7.0
    """

    name = "season"
    period = Constrained()
    smoothness = Constrained()

    def __init__(
        self,
        period: ArrayLike | None = None,
        *,
        harmonics: int = HARMONICS,
        smoothness: ArrayLike = 1.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(harmonics, bool) or not isinstance(harmonics, Integral) or harmonics < 1:
            raise ValueError(f"harmonics must be a whole number of at least 1, not {harmonics!r}.")
        self.harmonics: int = int(harmonics)
        add_parameter(self, "period", *self.batch_shape)
        add_parameter(self, "smoothness", *self.batch_shape)
        self.double()  # a period that is off in its seventh digit loses the phase of a long series
        self.smoothness = smoothness
        if period is not None:
            self.period = period

    def features(self, x: Tensor, origin: Tensor) -> Tensor:
        if x.shape[-1] != 1:
            raise ValueError(
                f"Season acts on one column, but x has {x.shape[-1]}. Name the column of time, as "
                "in Season(active_dims=[0])."
            )
        orders = torch.arange(1, self.harmonics + 1, dtype=x.dtype, device=x.device)
        period, smoothness = (v.to(x)[..., None, None] for v in (self.period, self.smoothness))
        sizes = orders**-smoothness
        angles = (x - origin) / period * (math.tau * orders)
        return waves(angles, sizes / sizes.norm(dim=-1, keepdim=True))
