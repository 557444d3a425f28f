"""One value for each edge of a lattice, as a function of the couplings on the edges."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_indices, as_inputs
from .._utils.devices import on_host
from ..linalg.matrices import diagonal
from ..linalg.terms import DenseTerm, Terms
from .algebra import OperatorKernel
from .base import Scaling
from .couplings import Isotropic
from .covariance import Coupling
from .parameters import Constrained, add_parameter
from .patches import averaged_matern
from .start import assign, is_untouched

_RESOLUTION = 200  # places that differ by less than this fraction of a lattice unit are the same


class Lattice(OperatorKernel):
    """Maps couplings x, (n, E), to one value for each of the E edges. It is not separable.

    An edge's patch holds the couplings near it, in its own frame, with zero beyond the boundary.
    All edges share one Matérn kernel on patches, averaged over an edge's four reflections, with a
    `lengthscale` for each orbit of places under them, nearest first. A `remainder`, independent for
    each x and edge, stands for the couplings outside the patch.

    Args:
        positions: of the sites of a regular lattice, (sites,) or (sites, 2), in any unit.
        edges: (E, 2), the sites of each edge, in the order of the columns of x and y.
        radius: of a patch, between midpoints, in lengths of the shortest edge.
        nu: 1.5 or 2.5, the smoothness.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Attributes:
        lengthscale: (orbits,), which can be assigned, as can the next two.
        outputscale: the factor on the Matérn kernel, a scalar.
        remainder: the variance of the remainder, a scalar.

    Raises:
        ValueError: if a shape, `nu` or a site's number is wrong, or `radius` is negative; if an
            edge is repeated, has no length or is over 2.9 times as long as another; if the
            positions are not regular; or, on evaluation, if x does not have E columns.

    Examples:
        >>> from opgp import kernels
        >>> kernel = kernels.Lattice([0, 1, 2, 3], [[0, 1], [1, 2], [2, 3]])
        >>> kernel.blocks([[1.0, 0.5, 0.2], [0.3, 0.9, 0.4]], [[1.0, 1.0, 1.0]]).shape
        torch.Size([2, 1, 3, 3])
    """

    output_scaling: Scaling = "shared"
    lengthscale = Constrained()
    outputscale = Constrained()
    remainder = Constrained()

    def __init__(
        self,
        positions: ArrayLike,
        edges: ArrayLike,
        *,
        radius: float = 2.0,
        nu: float = 2.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if nu not in (1.5, 2.5) or not radius >= 0:
            raise ValueError(f"nu must be 1.5 or 2.5 and radius ≥ 0, not {nu} and {radius}.")
        self._set_patches(*_patches(_ends(positions, edges), radius), nu)

    @classmethod
    def from_patches(
        cls, neighbours: ArrayLike, orbits: ArrayLike, nu: float = 2.5, **kwargs: Any
    ) -> Self:
        """A new kernel on the lattice of another, from that kernel's buffers of these names.

        Args:
            neighbours: (4, E, places), the edge at each place of each reflected patch, or E.
            orbits: (places,), which lengthscale each place has.
            nu: 1.5 or 2.5, the smoothness.
            **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

        Returns:
            A kernel with E outputs, whose parameters are as in a new one.

        Raises:
            ValueError: if the shapes disagree, an index is out of range or `nu` is not allowed.
        """
        edges, places = as_indices(neighbours, "neighbours"), as_indices(orbits, "orbits")
        if edges.ndim != 3 or len(edges) != 4 or places.shape != edges.shape[2:]:
            raise ValueError("neighbours must have shape (4, E, places) and orbits (places,).")
        if nu not in (1.5, 2.5) or edges.max() > edges.shape[1] or places.max() >= len(places):
            raise ValueError("nu must be 1.5 or 2.5, neighbours at most E and orbits below places.")
        kernel = cls.__new__(cls)
        OperatorKernel.__init__(kernel, **kwargs)
        kernel._set_patches(edges, places, nu)
        return kernel

    def _set_patches(self, neighbours: Tensor, orbits: Tensor, nu: float) -> None:
        self.d, self.nu = neighbours.shape[1], nu
        self.register_buffer("neighbours", neighbours)
        self.register_buffer("orbits", orbits)
        add_parameter(self, "lengthscale", int(orbits.max()) + 1)
        add_parameter(self, "outputscale")
        add_parameter(self, "remainder")

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.d,)

    def _seen(self, x: Tensor) -> Tensor:
        """(..., reflections, n·E, places)."""
        if x.shape[-1] != self.d:
            raise ValueError(f"x has {x.shape[-1]} columns, but the lattice has {self.d} edges.")
        patches = nn.functional.pad(x, (0, 1))[..., self.neighbours]
        return (patches / self.lengthscale.to(x)[self.orbits]).transpose(-4, -3).flatten(-3, -2)

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        self.require_room(x1, x2, 2 * self.d**2)
        right = self._seen(x2)
        left = None if x1 is x2 else self._seen(x1)[..., 0, :, :]
        values = averaged_matern(left, right, self.nu) * self.outputscale.to(x1)
        values = values.unflatten(-1, (x2.shape[-2], self.d)).unflatten(-3, (x1.shape[-2], self.d))
        same = (x1[..., :, None, :] == x2[..., None, :, :]).all(-1)
        values.diagonal(dim1=-3, dim2=-1).add_(self.remainder.to(x1) * same[..., None])
        return (DenseTerm(values),)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        variance, size = diagonal(covariance).real.mean(), x.std(correction=0)
        size = size if size > 0 else x.abs().max().clamp_min(1)
        rank = torch.arange(len(self.raw_lengthscale)).to(x)
        for name, value in {
            "raw_lengthscale": 5 * size * (1 + rank),
            "raw_outputscale": 2 * variance,
            "raw_remainder": variance / 100,
        }.items():
            if is_untouched(getattr(self, name)):
                assign(self, name, value)
        return self

    def noise(self) -> Coupling:
        """The form of the noise that `fit` learns beside this kernel.

        The data cannot tell noise from the remainder, so it starts far below: what is left
        unexplained then widens the error bars of the values themselves.

        Returns:
            An `Isotropic` coupling of E outputs, which starts at 1e-3 of the usual guess.
        """
        return Isotropic(self.d, start=1e-3)


def _ends(positions: ArrayLike, edges: ArrayLike) -> Tensor:
    """The two ends of each edge as complex numbers, in lattice units."""
    sites = as_inputs(positions, "positions").detach().cpu().double()
    pairs = as_indices(edges, "edges", len(sites)).cpu()
    if sites.shape[1] > 2 or pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs):
        raise ValueError(
            "positions must have shape (sites,) or (sites, 2) and edges (E, 2), not "
            f"{tuple(sites.shape)} and {tuple(pairs.shape)}."
        )
    ends = torch.view_as_complex(nn.functional.pad(sites, (0, 2 - sites.shape[1])))[pairs]
    lengths = ends.diff().abs()
    if not lengths.all():
        raise ValueError(f"edges[{lengths.argmin()}] joins two sites at the same position.")
    if len(pairs.sort().values.unique(dim=0)) < len(pairs):
        raise ValueError("edges lists an edge twice; give each once, in either direction.")
    if lengths.max() > 2.9 * lengths.min():
        raise ValueError(
            f"edges[{lengths.argmax()}] is far longer than the others. Boundaries must be open; "
            "put the sites of a ring on a circle."
        )
    return ends / lengths.min()


@on_host()
def _patches(ends: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """The edge at each place of each reflected patch, (4, E, places), and each place's orbit.

    A place is a midpoint with a direction, so crossing edges differ. E stands for no edge.
    """
    count, middle, along = len(ends), ends.mean(1), ends.diff()[:, 0]
    own, other = ((middle[:, None] - middle).abs() <= radius + 1 / _RESOLUTION).nonzero().T
    offset = (middle[other] - middle[own]) / along[own].sgn()
    turn = (along[other] / along[own].sgn()).square()  # the same for either direction
    keys = torch.column_stack([offset.abs(), offset.real, offset.imag, turn.real, turn.imag])
    signs = [[1, u, v, 1, u * v] for u in (1, -1) for v in (1, -1)]
    keys = (keys * _RESOLUTION + 1e-3 * keys.sign()).round().long() * torch.tensor(signs)[:, None]
    places, place = keys.flatten(0, 1).unique(dim=0, return_inverse=True)
    if len(places) > 20 * own.bincount().max():
        raise ValueError("The edges have few surroundings in common; positions must be regular.")
    neighbours = torch.full((4, count, len(places)), count)
    neighbours[torch.arange(4)[:, None], own, place.view(4, -1)] = other
    on_axis = (places[:, 1:3] == 0).any(1)
    places[:, 4] *= places[:, 1].sign() * places[:, 2].sign() + on_axis * places[:, 4].sign()
    places[:, 1:3] = places[:, 1:3].abs()
    return neighbours, places.unique(dim=0, return_inverse=True)[1]
