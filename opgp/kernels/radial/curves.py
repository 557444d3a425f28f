"""Distances between vectors, and between curves given by their values on a grid."""

import math
from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, RQKernel, ScaleKernel
from torch import Tensor

from ..._utils.arrays import ArrayLike, as_inputs, pack, some
from ..._utils.modules import apply_to_points
from ..profiles import power
from ..scalar import scalar_gram, squared_distances
from ..spaces import Grid
from ..start import start_scalar
from .kernel import Distance, Radial, Verdict


class OnGrid(Distance):
    """`grid` is a `Grid` or its nodes. None gives every value the weight 1, as for vectors."""

    def __init__(self, grid: Grid | ArrayLike | None = None) -> None:
        super().__init__()
        self.grid = grid if grid is None or isinstance(grid, Grid) else Grid(grid)

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        curves = as_inputs(x, name, batched=batched)
        self.weights(curves, name)
        return curves

    def weights(self, x: Tensor, name: str = "x") -> Tensor:
        if self.grid is None:
            return x.new_ones(x.shape[-1])
        if x.shape[-1] != self.grid.d:
            raise ValueError(
                f"{name} has {x.shape[-1]} values a curve, but grid has {self.grid.d} nodes."
            )
        return self.grid.weights.to(x)


def between(embed: Callable[[Tensor], Tensor], x1: Tensor, x2: Tensor) -> Tensor:
    left = embed(x1)
    return squared_distances(left, left if x2 is x1 else embed(x2))


class Hilbert(OnGrid):
    """t = Σ w_i (f_i - g_i)², the squared L² norm under the grid's quadrature weights.

    Args:
        grid: a `Grid` or its p increasing nodes, at which the rows of x, (n, p), give the curves.
            None gives every value the weight 1, as for vectors.

    Raises:
        ValueError: if the nodes make no `Grid`, or, on evaluation, x has another number of columns.

    Examples:
        >>> from opgp.kernels import distances
        >>> distance = distances.Hilbert([0.0, 1.0, 2.0])
        >>> x = distance.encode([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]])
        >>> distance.matrix(x, x).round().tolist()
        [[0.0, 2.0], [2.0, 0.0]]
    """

    characteristic = Verdict("yes", "Theorems 3.1 and 3.2, on a Hilbert space")
    strong_negative_type = Verdict("no", "a squared norm sees only the means; use Lp(grid, 2)")

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return between(self.weights(x1).sqrt().mul, x1, x2)


class Derivative(OnGrid):
    """The squared L² norm of the difference of the curves' derivatives, by divided differences.

    Args:
        grid: a `Grid` or its p increasing nodes, at which the rows of x, (n, p), give the curves.
            Its weights are not used.
        order: of the derivative.

    Raises:
        ValueError: if there is no valid grid, unless 1 ≤ order < p, or, on evaluation, if x has
            another number of columns.

    Examples:
        >>> from opgp.kernels import distances
        >>> distance = distances.Derivative([0.0, 1.0, 2.0])
        >>> x = distance.encode([[0.0, 0.0, 0.0], [5.0, 5.0, 5.0], [0.0, 1.0, 2.0]])
        >>> distance.matrix(x, x)[0].round().tolist()
        [0.0, 0.0, 2.0]
    """

    characteristic = Verdict(
        "no", "Proposition 5.2 fails: curves that differ by a constant are merged"
    )

    def __init__(self, grid: Grid | ArrayLike, order: int = 1) -> None:
        super().__init__(grid)
        if self.grid is None or not 1 <= order < self.grid.d:
            raise ValueError(f"order must be at least 1 and below the grid's size, not {order}.")
        self.order = order

    def _embed(self, x: Tensor) -> Tensor:
        assert self.grid is not None
        self.weights(x)
        nodes = self.grid.nodes.to(x)
        for k in range(1, self.order + 1):
            spans = (nodes[k:] - nodes[:-k]) / k
            x = x.diff() / spans
        return x * spans.sqrt()

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return between(self._embed, x1, x2)


class CovarianceForm(OnGrid):
    """t = ∫∫ u(a) k(a, b) u(b) da db, for u = f - g. It is valid on L^p for every p.

    Args:
        grid: a `Grid` or its p increasing nodes, at which the rows of x, (n, p), give the curves.
        kernel: k, a scalar GPyTorch kernel on the grid's nodes. Its parameters are learned.

    Raises:
        ValueError: if the nodes make no `Grid`, or, on evaluation, x has another number of columns.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp.kernels import Radial, distances
        >>> Radial(distances.CovarianceForm([0.0, 1.0, 2.0], RBFKernel())).characteristic.answer
        'yes'
    """

    grid: Grid

    def __init__(self, grid: Grid | ArrayLike, kernel: Kernel) -> None:
        if grid is None:
            raise ValueError("grid must be a Grid or its nodes, as kernel is evaluated there.")
        super().__init__(grid)
        self.kernel = kernel

    def _gram(self) -> Tensor:
        nodes = self.grid.nodes[:, None]
        return scalar_gram(self.kernel, nodes, nodes)

    @property
    def characteristic(self) -> Verdict:
        values = torch.linalg.eigvalsh(self._gram().detach())
        if values[0] > 1e-13 * values[-1]:
            return Verdict(
                "yes", "Theorems 4.1 and 4.3: the form is strictly positive on this grid"
            )
        if (strict := strictly_positive(self.kernel)).answer == "yes":
            return Verdict("yes", f"Theorems 4.1 and 4.3: {strict.reason}")
        return Verdict("no", "Theorems 4.1 and 4.3 fail: a singular form merges distinct curves")

    def start(self, x: Tensor) -> None:
        start_scalar(self.kernel, self.grid.nodes[:, None] / 10)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        weights, centre = self.weights(x1), x2[:1].detach().sum(0)
        u, v = (x1 - centre) * weights, (x2 - centre) * weights
        form = self._gram().to(x1)
        left, right = u @ form, v @ form
        return from_inner_products((left * u).sum(1), (right * v).sum(1), left @ v.T)


def from_inner_products(first: Tensor, second: Tensor, cross: Tensor) -> Tensor:
    """‖a‖² + ‖b‖² - 2<a, b>. What is within rounding of zero is zero."""
    sizes = first[:, None] + second
    squares = sizes - 2 * cross
    return squares.masked_fill(squares < 32 * torch.finfo(squares.dtype).eps * sizes, 0)


def strictly_positive(kernel: Kernel) -> Verdict:
    """Whether `kernel` is known to be bounded and integrally strictly positive definite."""
    while type(kernel) is ScaleKernel:
        kernel = kernel.base_kernel
    if type(kernel) in (MaternKernel, RBFKernel, RQKernel) and kernel.active_dims is None:
        return Verdict("yes", f"{type(kernel).__name__} is strictly positive definite")
    if isinstance(kernel, Radial):
        return kernel.characteristic
    return Verdict("unknown", f"{type(kernel).__name__} may not be strictly positive definite")


class Lp(OnGrid):
    """t = ‖f - g‖_p^exponent. By default it is the norm itself.

    Args:
        grid: a `Grid` or its increasing nodes, one for each column of x. None gives every value the
            weight 1, as for vectors.
        p: the order of the norm, from 1 to 2.
        exponent: above 0 and at most p.

    Raises:
        ValueError: if `p` or `exponent` is out of range, the nodes make no `Grid`, or, on
            evaluation, x has another number of columns.

    Examples:
        >>> from opgp.kernels import distances
        >>> distance = distances.Lp(None, 1)
        >>> x = distance.encode([[0.0, 0.0], [3.0, 4.0]])
        >>> distance.matrix(x, x).tolist()
        [[0.0, 7.0], [7.0, 0.0]]
    """

    def __init__(self, grid: Grid | ArrayLike | None, p: float, *, exponent: float = 1.0) -> None:
        super().__init__(grid)
        pointer = "distances.CovarianceForm is positive definite on every L^p."
        if not 1 <= p <= 2:
            why = "L^p is not of negative type above 2" if p > 2 else "below 1 it is no norm"
            raise ValueError(f"p={p} does not give a positive definite kernel: {why}. {pointer}")
        if not 0 < exponent <= p:
            raise ValueError(
                f"exponent={exponent} must lie in (0, p], or the kernel is not positive definite; "
                f"in particular the Gaussian of an L^p norm is not, for p < 2. {pointer}"
            )
        self.p, self.exponent = float(p), float(exponent)

    characteristic = Verdict("yes", "Theorems 4.2 and 4.4; for p = 1, Proposition 5.2")

    @property
    def strong_negative_type(self) -> Verdict:
        """Whether its `DistanceKernel` is characteristic, which it is if `exponent` is below p."""
        if self.exponent < self.p:
            return Verdict("yes", "a power below 1 of a metric of negative type has strong type")
        return Verdict("no", "a sum over coordinates sees only the law of each coordinate")

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        scale = self.weights(x1) ** (1 / self.p)
        if self.p == 2:
            return power(between(scale.mul, x1, x2), self.exponent / 2)
        norms = torch.cdist(x1 * scale, x2 * scale, p=self.p)
        return norms if self.exponent == 1 else power(norms, self.exponent)


class Metric(Distance):
    """t = ρ, not squared, for a metric of negative type. `fit` checks that on its points.

    Args:
        function: maps rows (n, p) and (m, p) to (n, m). It may be a module.

    Raises:
        ValueError: on evaluation, if `function` gives another shape or a value that is not ≥ 0;
            from `start`, if it is not of negative type on up to 300 of the points.

    Examples:
        >>> import torch
        >>> from opgp.kernels import Radial, distances
        >>> kernel = Radial(distances.Metric(torch.cdist))
        >>> kernel([0.0, 1.0, 3.0]).to_dense().shape
        torch.Size([3, 3])
    """

    characteristic = Verdict("yes", "Theorem 4.2, if it is a metric of negative type")

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        values = self.function(x1, x2)
        if values.shape != (len(x1), len(x2)) or not (values >= 0).all():
            raise ValueError(f"function must return distances ≥ 0 of shape {(len(x1), len(x2))}.")
        return values.to(x1.dtype)

    def start(self, x: Tensor) -> None:
        few = some(x, 300)
        t = self.forward(few, few)
        values = torch.linalg.eigvalsh(t.mean(0) + t.mean(1, keepdim=True) - t.mean() - t)
        if values[0] < -math.sqrt(torch.finfo(t.dtype).eps) * values[-1]:
            raise ValueError(
                "function is not of negative type on x, so no profile of it is positive definite "
                f"at every scale: the centred matrix has the eigenvalue {values[0]:.3g}. Use "
                "distances.CovarianceForm or distances.Embedding."
            )


class Embedding(Distance):
    """t = ‖E f - E g‖², for a map E of your own.

    Args:
        function: E, a function or module from (n, p) to (n, ...), real or complex.
        injective: whether you know E to be, which makes the kernel characteristic.

    Examples:
        >>> from opgp.kernels import distances
        >>> distance = distances.Embedding(lambda x: x.cumsum(1), injective=True)
        >>> x = distance.encode([[0.0, 0.0], [1.0, 1.0]])
        >>> distance.matrix(x, x).round().tolist()
        [[0.0, 5.0], [5.0, 0.0]]
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], *, injective: bool | None = None
    ) -> None:
        super().__init__()
        self.function, self.injective = function, injective

    @property
    def characteristic(self) -> Verdict:
        if self.injective is None:
            return super().characteristic
        return Verdict("yes" if self.injective else "no", "Proposition 5.2, as declared")

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return between(lambda x: pack(apply_to_points(self.function, x)).flatten(1), x1, x2)
