"""Two processes with a given covariance between them."""

from typing import NamedTuple

import gpytorch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, deviations, same_width, with_precision
from .._utils.devices import follow
from .._utils.guards import guarded
from ..data.observations import NoiseSource, Observations, as_directions
from ..kernels import Coupling, OperatorKernel, as_operator_kernel
from ..linalg.matrices import identity, mm, sandwich
from ..linalg.terms import flatten, total
from ..process.latent import matching_points
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..solvers import Solver
from ..solvers.exact import exactly
from .kernel import Cross, Existence, JointKernel, existence_of, require_existence, split_blocks


class _Embedded(Coupling):
    """A noise covariance on one part, as one on H ⊕ H."""

    def __init__(self, coupling: Coupling, picks: Tensor) -> None:
        super().__init__(picks.shape[1])
        self.coupling = coupling
        self.register_buffer("picks", picks)

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        matrix = self.coupling(dtype)
        return sandwich(self.picks.T.to(matrix.real.dtype), matrix)


@guarded
class JointProcess(gpytorch.Module):
    """Processes f and g of mean zero, with kernels K and L, and E f(s) g(t)* = cross(s, t).

    Whether such a pair exists depends on the points, and is checked on those that are used.

    Args:
        K: the kernel of f, with d_K outputs.
        L: the kernel of g, with d_L outputs.
        cross: maps points (n, p) and (m, p) to (n, m, d_K, d_L). It may be a module or a kernel.
        complex: makes the pair circular complex even though the kernels are real.

    Attributes:
        process: the pair as one `GaussianProcess` on H ⊕ H, the outputs of f first.

    Raises:
        TypeError: if K or L is not a kernel.
        ValueError: if K or L is a difference of kernels, or has a batch shape.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(1))
        >>> pair = opgp.JointProcess(kernel, kernel, cross=0.5 * kernel)
        >>> given = pair.condition(second=opgp.Observations([0.0], [[2.0]]))
        >>> round(given.first.predict([0.0]).mean.item(), 6)
        1.0
    """

    def __init__(
        self, K: Kernel, L: Kernel, *, cross: Cross | Kernel, complex: bool = False
    ) -> None:
        super().__init__()
        self.process = GaussianProcess(JointKernel(K, L, cross), complex=complex)
        self._lifted: dict[tuple[nn.Module, int], nn.Module] = {}

    @property
    def kernel(self) -> JointKernel:
        """The kernel on H ⊕ H, which `fit` can learn."""
        assert isinstance(self.process.kernel, JointKernel)
        return self.process.kernel

    @property
    def first(self) -> "Part":
        """The process f by itself."""
        return Part(self, 0)

    @property
    def second(self) -> "Part":
        """The process g by itself."""
        return Part(self, 1)

    def _picks(self, x: Tensor) -> tuple[Tensor, ...]:
        """The rows of the identity that belong to each part."""
        sizes = [kernel.output_space(x).d for kernel in (self.kernel.first, self.kernel.second)]
        return identity(sum(sizes), x).split(sizes)

    def _blocks(self, x: ArrayLike) -> tuple[Tensor, int]:
        points = self.kernel.encode(x).double()
        return self.kernel.blocks(points, points).transpose(1, 2), len(self._picks(points)[0])

    @torch.no_grad()
    def existence(self, x: ArrayLike) -> Existence:
        """Whether the pair exists on x.

        Args:
            x: m points, (m,) or (m, p).

        Returns:
            A result that is true or false, and says why.
        """
        return existence_of(*self._blocks(x))

    @torch.no_grad()
    def check(self, x: ArrayLike) -> None:
        """Checks that the pair exists on x and the observed points together.

        Args:
            x: m points, (m,) or (m, p).

        Raises:
            NoSuchProcess: if it does not.
        """
        points, data = self.kernel.encode(x), self.process.data
        if data is not None:
            points = torch.cat(same_width([matching_points(points, data.x, self.kernel), data.x]))
        if len(points):
            require_existence(*self._blocks(points))

    def sample(
        self, x: ArrayLike, count: int = 1, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draws f and g jointly.

        Args:
            x: m points, (m,) or (m, p).
            count: the number of draws.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            The draws of f, (count, m, d_K), and of g, (count, m, d_L).

        Raises:
            NoSuchProcess: if the pair does not exist on x and the observed points together.
        """
        self.check(x)
        draws = self.process.sample(x, count, generator=generator)
        d = len(self._picks(self.kernel.encode(x))[0])
        return draws[..., :d], draws[..., d:]

    @torch.no_grad()
    def is_independent(self, x: ArrayLike) -> bool:
        """Whether f and g are independent on x, given what was observed.

        Args:
            x: m points, (m,) or (m, p).

        Returns:
            True if every correlation between them, in units of the prior's deviations, is at most
            1e-10.

        Raises:
            NoSuchProcess: if the pair does not exist on x and the observed points together.
        """
        self.check(x)
        prior, d = self._blocks(x)
        k, _, g = split_blocks(prior, d)
        cross = split_blocks(self.process.predict(x).covariance, d)[1]
        return bool((cross.abs() <= 1e-10 * torch.outer(deviations(k), deviations(g))).all())

    @torch.no_grad()
    def conditional_covariance(self, x: ArrayLike) -> Tensor:
        """The covariance of f on x, given g on all of x without noise.

        Args:
            x: m points, (m,) or (m, p).

        Returns:
            A tensor (m, d_K, m, d_K), which before any other observation is G_K - G_T G_L⁺ G_T*.

        Raises:
            NoSuchProcess: if the pair does not exist on x and the observed points together.
        """
        points = self.kernel.encode(x).double()
        zeros = points.new_zeros(len(points), len(self._picks(points)[1]))
        return self.condition(second=Observations(points, zeros)).first.predict(points).covariance

    def has_conditional_covariance_of(self, other: "JointProcess", x: ArrayLike) -> bool:
        """Whether `conditional_covariance` agrees: for one T, K1 - K2 = T (L1⁺ - L2⁺) T*.

        The conditional means may still differ.

        Args:
            other: another pair.
            x: m points, (m,) or (m, p).

        Returns:
            True if they have one shape and agree to 1e-8 of the prior's variances.

        Raises:
            NoSuchProcess: if either pair does not exist on x.
        """
        own, theirs = self.conditional_covariance(x), other.conditional_covariance(x)
        if own.shape != theirs.shape:
            return False
        scale = deviations(total(split_blocks(*joint._blocks(x))[0] for joint in (self, other)))
        return bool((flatten(own - theirs).abs() <= 1e-8 * torch.outer(scale, scale)).all())

    def condition(
        self,
        *,
        first: Observations | None = None,
        second: Observations | None = None,
        solver: Solver | None = None,
    ) -> "JointProcess":
        """The pair given observations of f, of g or of both, at any points.

        L may be singular. Values without noise must then lie in the range of its Gram matrix.

        Args:
            first: observations of f, with d_K outputs.
            second: observations of g, with d_L outputs.
            solver: an exact solver from `opgp.solvers`; by default the cheapest.

        Returns:
            A new pair. This one does not change.

        Raises:
            NoSuchProcess: if the pair does not exist on the observed points.
            ValueError: if the observations have the wrong number of outputs, or cannot occur.
        """
        posterior = JointProcess(self.kernel.first, self.kernel.second, cross=self.kernel.cross)
        posterior.process, posterior._lifted = self.process, self._lifted
        for part, data in enumerate((first, second)):
            if data is not None:
                posterior.process = posterior.process.given(self.lift(data, part), solver=solver)
        with torch.no_grad():
            if (given := posterior.process.conditioning()) is not None:
                self.check(given.problem.x[:1])
                exactly(given, "A joint process").require_range()
        return posterior

    def lift(self, data: Observations, part: int) -> Observations:
        """Turns observations of one process into observations of the pair.

        Args:
            data: observations of f or of g.
            part: 0 for f, and 1 for g.

        Returns:
            Observations with d_K + d_L outputs, for `process` or for `opgp.fit`.

        Raises:
            ValueError: if `data` has another number of outputs than that process.
        """
        data = data.map(lambda tensor: follow(tensor, self.kernel))
        picks = self._picks(data.x)[part]
        if data.d != len(picks):
            name = ("first", "second")[part]
            raise ValueError(f"{name} has {len(picks)} outputs, but its observations {data.d}.")
        lifted = data.map(lambda tensor: tensor)
        lifted.directions = _embed(data.directions, picks, len(data))
        if data.noise_covariance is not None:
            covariance = with_precision(data.noise_covariance, picks.dtype)
            lifted.noise_covariance = sandwich(picks.T, covariance)
        for module, _ in data.sources:  # one lifted module for each, so that they stay shared
            if (module, part) not in self._lifted:
                self._lifted[module, part] = (
                    _Embedded(module, picks)
                    if isinstance(module, Coupling)
                    else as_operator_kernel(module).congruence(picks)
                )
        lifted.sources = tuple(NoiseSource(self._lifted[m, part], rows) for m, rows in data.sources)
        return lifted


def _embed(directions: Tensor | None, picks: Tensor, count: int) -> Tensor:
    if directions is None:
        return picks.expand(count, -1, -1)
    return mm(with_precision(directions, picks.dtype).to(picks.device), picks)


class Part(NamedTuple):
    """One process of a pair, with the methods of a `GaussianProcess`.

    `JointProcess.first` and `JointProcess.second` return it. Below, d counts its own outputs.

    Attributes:
        joint: the pair.
        position: 0 for f, and 1 for g.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(1))
        >>> pair = opgp.JointProcess(kernel, kernel, cross=0.5 * kernel)
        >>> pair.second.sample([0.0, 1.0], 3).shape
        torch.Size([3, 2, 1])
    """

    joint: JointProcess
    position: int

    @property
    def kernel(self) -> OperatorKernel:
        """The kernel of its prior."""
        return (self.joint.kernel.first, self.joint.kernel.second)[self.position]

    def predict(
        self,
        x: ArrayLike,
        *,
        noisy: bool | None = None,
        noise: ArrayLike | None = None,
        directions: ArrayLike | None = None,
    ) -> Prediction:
        """As `GaussianProcess.predict`, for this process alone.

        Args:
            x: m points, (m,) or (m, p).
            noisy: whether to predict new observations, with their noise, in place of the process.
            noise: the known variances of those observations, which broadcast to the result.
            directions: vectors a, (m, d) or (m, q, d), to predict ⟨a, f(s)⟩ in place of f(s).

        Returns:
            The law of (m, d) values; with `directions`, of (m,) or (m, q).

        Raises:
            NoSuchProcess: if the pair does not exist on x and the observed points together.
        """
        self.joint.check(x)
        points = self.kernel.encode(x)
        given = None if directions is None else as_tensor(directions, "directions")
        vectors = None if given is None else as_directions(given, len(points))
        embedded = _embed(vectors, self.joint._picks(points)[self.position], len(points))
        embedded = embedded[:, 0] if given is not None and given.ndim == 2 else embedded
        return self.joint.process.predict(points, noisy=noisy, noise=noise, directions=embedded)

    def sample(
        self, x: ArrayLike, count: int = 1, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws this process at x.

        Args:
            x: m points, (m,) or (m, p).
            count: the number of draws.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            The draws, (count, m, d).

        Raises:
            NoSuchProcess: if the pair does not exist on x and the observed points together.
        """
        return self.predict(x).sample(count, generator=generator)

    def log_prob(self, data: Observations, *, solver: Solver | None = None) -> Tensor:
        """The log density of observations of this process, given those that the pair has.

        Args:
            data: observations with d outputs.
            solver: one from `opgp.solvers`; by default the cheapest exact one.

        Returns:
            A tensor with no axes.

        Raises:
            ValueError: if `data` has another number of outputs.
        """
        return self.joint.process.log_prob(self.joint.lift(data, self.position), solver=solver)

    def condition(self, data: Observations, *, solver: Solver | None = None) -> "Part":
        """Conditions the pair on observations of this process, as `JointProcess.condition`.

        Args:
            data: observations with d outputs.
            solver: an exact solver from `opgp.solvers`; by default the cheapest.

        Returns:
            This process in the new pair, which is its `joint`.
        """
        first, second = (None, data) if self.position else (data, None)
        return Part(self.joint.condition(first=first, second=second, solver=solver), self.position)
