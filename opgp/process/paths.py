"""Draws as functions."""

import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, same_width
from .._utils.guards import guarded
from ..kernels import OperatorKernel
from ..kernels.features import Draws, feature_draws
from ..kernels.means import Mean
from ..linalg.matrices import slices, white_noise
from ..linalg.spectrum import Spectrum
from ..linalg.terms import total
from ..solvers.base import Conditioning
from .latent import Latent, matching_points


@guarded
class Paths:
    """`count` fixed functions. Calling it at m points gives (count, m, d), differentiably in them.

    It is a snapshot of the process, and carries no gradient to its parameters.

    `sample_paths` makes it; there is no need to call the constructor.

    Args:
        kernel: the kernel of the prior.
        mean: the mean of the prior.
        given: the factored observations of a posterior, or None for a prior.
        count: the number of functions.
        features: the number of random frequencies for each stationary scalar kernel, or None.
        anchors: the points of an orthonormal expansion, (k,) or (k, p), or None.
        complex: whether the draws are complex even though the kernel is real.
        generator: the source of random numbers; by default torch's global one.

    Raises:
        ValueError: if both `features` and `anchors` are given, or a count is not positive.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> paths = opgp.GaussianProcess(kernel).sample_paths(4, features=16)
        >>> paths([0.0, 1.0, 2.0]).shape, torch.equal(paths([0.5]), paths([0.5]))
        (torch.Size([4, 3, 2]), True)
    """

    @guarded
    @torch.no_grad()
    def __init__(
        self,
        kernel: OperatorKernel,
        mean: Mean,
        given: Conditioning | None,
        count: int,
        *,
        features: int | None,
        anchors: ArrayLike | None,
        complex: bool,
        generator: torch.Generator | None,
    ) -> None:
        if features is not None and anchors is not None:
            raise ValueError("Pass features= or anchors=, not both.")
        if count < 1 or (features is not None and features < 1):
            raise ValueError(f"count and features must be positive, not {count} and {features}.")
        self.kernel, self.mean, self.count, self.features = kernel, mean, count, features
        self._given, self._complex = given, complex
        device = torch.device("cpu") if generator is None else generator.device
        seed = torch.randint(2**62, (), generator=generator, device=device)
        self._seed, self._like = int(seed), None if given is None else given.x
        self._prior: Draws | None = None
        if anchors is not None:
            points = self._points(anchors, "anchors")
            self._prepare(
                points if given is None else torch.cat(same_width([points, given.x])), True
            )
        elif given is not None:
            self._prepare(given.x, False)

    def _points(self, x: ArrayLike, name: str) -> Tensor:
        points = self.kernel.encode(x, name)
        return (
            points.double()
            if self._like is None
            else matching_points(points, self._like, self.kernel, name)
        )

    @torch.no_grad()
    def _prepare(self, x: Tensor, anchored: bool) -> None:
        """Makes the draws. A prior waits for its first points, to learn their columns."""
        x = x.detach().clone()
        space, generator = self.kernel.output_space(x), torch.Generator().manual_seed(self._seed)
        self._like, self._d = x, space.d
        self._dtype = x.dtype.to_complex() if self._complex or space.complex else x.dtype

        def noise(*shape: int) -> Tensor:
            like = x.new_empty(0, dtype=self._dtype)
            return white_noise(*shape, self.count, like=like, generator=generator)

        if anchored:  # f(s) = Σ_i φ_i(s) Z_i, with φ_i = K(s, anchors) u_i / √λ_i
            precise = x.double()
            spectrum = Spectrum.of(self.kernel.terms(precise, precise))
            scaled = noise(len(spectrum.values)) * spectrum.values.rsqrt()[:, None]
            weights = spectrum.dual.synthesise(scaled).view(len(x), space.d, -1)
            self._prior = lambda at: total(
                term.matmul(weights) for term in self.kernel.terms(at.double(), precise)
            ).to(self._dtype)
        else:
            self._prior = feature_draws(self.kernel, x[:1], self.features, noise, generator)
        if self._given is not None:
            seen = self._evaluate_prior(self._given.x)
            self._weights = self._given.weights - self._given.simulate(seen, noise)

    def _evaluate_prior(self, x: Tensor) -> Tensor:
        assert self._prior is not None
        return torch.cat([self._prior(x[rows]) for rows in slices(len(x), 1024)])

    def __call__(self, x: ArrayLike) -> Tensor:
        """Evaluates every function.

        Args:
            x: m points, (m,) or (m, p).

        Returns:
            The values, (count, m, d). If the process has seen data, each has the shape of their
            outputs, so that a one-dimensional y gives (count, m).

        Raises:
            ValueError: if x is not finite, or has other columns than the earlier points.
        """
        points = self._points(x, "x")
        if self._prior is None:
            self._prepare(points, False)
        values = self._evaluate_prior(points) + self.mean.at(points, self._d)[..., None]
        shape = self.kernel.output_shape or (self._d,)
        if self._given is not None:
            values = values + Latent([self.kernel], points, self._given).regress(self._weights)
            shape = self._given.problem.data.output_shape
        return values.movedim(-1, 0).reshape(self.count, len(points), *shape)
