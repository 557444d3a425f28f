"""The reproducing kernel Hilbert space of an operator-valued kernel."""

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import (
    ArrayLike,
    as_inputs,
    as_tensor,
    pack,
    require_finite,
    same_width,
    unpack,
    with_precision,
)
from .._utils.devices import follow
from .._utils.modules import snapshot
from ..kernels import OperatorKernel, as_operator_kernel
from ..linalg.matrices import NotPositiveDefinite, generalised_inverse, mm, slices
from ..linalg.terms import Entries, SeparableTerm, Terms, total
from ..process.latent import matching_points


def frozen(kernel: Kernel, x: ArrayLike, name: str = "kernel") -> OperatorKernel:
    """A snapshot, taken after any weights that the kernel draws at its first call are drawn."""
    view = as_operator_kernel(kernel, name, signed=True)
    view.output_space(sample_points(view, x))
    return snapshot(view, linked=False)


def sample_points(kernel: OperatorKernel, x: ArrayLike, *others: OperatorKernel) -> Tensor:
    """x for `kernel`, and for any `others` that are evaluated there too."""
    points = follow(kernel.encode(x), *others).detach().double()
    if not len(points):
        raise ValueError("x has no points.")
    return points.clone()


def point_blocks(kernel: OperatorKernel, x: Tensor) -> Tensor:
    """K(s, s) at each point, (n, d, d)."""
    return total(term.dense()[:, 0, :, 0] for term in kernel.terms(*2 * [x[:, None]]))


def as_values(value: ArrayLike, name: str, like: Tensor) -> Tensor:
    """Real or complex values, with the precision and the device of `like`."""
    return with_precision(as_tensor(value, name), like.dtype).to(like.device)


def as_vectors(value: ArrayLike, name: str, x: Tensor, d: int) -> Tensor:
    """One vector of H for each point, (n, d)."""
    vectors = as_values(value, name, x)
    if vectors.shape[:1] != x.shape[:1] or vectors.numel() != len(x) * d:
        raise ValueError(f"{name} must have shape {(len(x), d)}, not {tuple(vectors.shape)}.")
    require_finite(vectors, name, "it must be finite")
    return vectors.reshape(len(x), d)


class InducedKernel(OperatorKernel):
    """The scalar kernel ⟨a, K(s, t) b⟩ on pairs (s, a), which `pairs` packs into rows.

    Args:
        kernel: K.
        d: the number of outputs of K.
        complex: whether the vectors a are complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> scalar = dilation.InducedKernel(kernel, 2)
        >>> rows = scalar.pairs([0.0], [[3.0, 4.0]])
        >>> scalar.blocks(rows, rows).item()
        25.0
    """

    def __init__(self, kernel: Kernel, d: int, *, complex: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel, self.d, self.parts = as_operator_kernel(kernel), d, 2 if complex else 1

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (1,)

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        return follow(as_inputs(x, name, batched=batched), self)

    def pairs(self, s: ArrayLike, a: ArrayLike) -> Tensor:
        """Packs points and vectors as inputs of this kernel.

        Args:
            s: points, (n,) or (n, p).
            a: a vector for each, (n, d).

        Returns:
            The rows, (n, p + d), or (n, p + 2d) if the kernel is complex.

        Raises:
            ValueError: if `a` has another shape, is not finite, or is complex though the kernel is
                not.
        """
        points = self.kernel.encode(s, "s")
        vectors = as_vectors(a, "a", points, self.d)
        if vectors.is_complex() and self.parts == 1:
            raise ValueError("a is complex; build the kernel with complex=True.")
        vectors = vectors.to(points.dtype.to_complex()) if self.parts == 2 else vectors
        return torch.cat([points, pack(vectors).flatten(1)], 1)

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        width = self.d * self.parts
        shape = self.d, self.parts
        a, b = (unpack(x[..., -width:].unflatten(-1, shape)).conj() for x in (x1, x2))
        terms = self.kernel.terms(x1[..., :-width], x2[..., :-width])
        if a.ndim == b.ndim == 2 and not self.batch_shape:
            sides = [Entries(torch.arange(len(v), device=v.device), v) for v in (a, b)]
            values = total(term.entries(*sides) for term in terms)
        else:
            blocks = total(term.dense() for term in terms)
            values = (a[..., None, None] * blocks * b.conj()[..., None, None, :, :]).sum((-3, -1))
        return (SeparableTerm(values, x1.new_ones(1, 1)),)


def _outline(kernel: Kernel) -> list:
    """The kinds of a kernel's parts, their plain settings and their parameters."""
    parts = [
        (type(part), {k: v for k, v in vars(part).items() if isinstance(v, int | float | str)})
        for part in kernel.modules()
    ]
    return [parts, [parameter.tolist() for parameter in kernel.parameters()]]


class Element:
    """The function F(s) = Σ_j K(s, x_j) c_j. Elements of one kernel add, and scale by numbers.

    With one point and c = b it is the section K(·, t) b, and `section.inner(F)` is ⟨b, F(t)⟩.

    Args:
        kernel: K, with d outputs. A snapshot of it is kept.
        x: the points x_j, (n,) or (n, p).
        coefficients: c, (n, d).

    Raises:
        ValueError: if x is empty, or the coefficients are not finite or have another shape.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> section = dilation.Element(kernel, [0.0], [[3.0, 4.0]])
        >>> section([0.0]).tolist(), (2 * section).norm().item()
        ([[3.0, 4.0]], 10.0)
    """

    def __init__(self, kernel: Kernel, x: ArrayLike, coefficients: ArrayLike) -> None:
        self.kernel = frozen(kernel, x)
        self.x = sample_points(self.kernel, x)
        d = self.kernel.output_space(self.x).d
        self.coefficients = as_vectors(coefficients, "coefficients", self.x, d)

    def __call__(self, s: ArrayLike, a: ArrayLike | None = None) -> Tensor:
        """Evaluates the function.

        Args:
            s: points, (m,) or (m, p).
            a: None, or a vector for each point, (m, d).

        Returns:
            F(s), (m, d); or, if `a` is given, f(s, a) = ⟨a, F(s)⟩, (m,).

        Raises:
            ValueError: if `s` or `a` is not finite or has the wrong shape.
        """
        points = matching_points(self.kernel.encode(s, "s"), self.x, self.kernel, "s")
        chunks = (self.kernel.terms(points[rows], self.x) for rows in slices(len(points), 512))
        weights = self.coefficients[..., None]
        values = torch.cat([total(t.matmul(weights) for t in terms) for terms in chunks])[..., 0]
        if a is None:
            return values
        return (as_vectors(a, "a", points, values.shape[1]).conj() * values).sum(1)

    def _require_same_space(self, other: "Element") -> None:
        others = matching_points(other.x[:2], self.x, self.kernel)
        points = torch.cat(same_width([self.x[:2], others]))
        own, theirs = (element.kernel.blocks(points, points) for element in (self, other))
        if _outline(self.kernel) != _outline(other.kernel) or not torch.equal(own, theirs):
            raise ValueError("The two elements belong to different kernels.")

    def inner(self, other: "Element") -> Tensor:
        """The inner product of the RKHS, conjugate linear in this element.

        Args:
            other: an element of the same kernel.

        Returns:
            ⟨self, other⟩, a tensor with no axes.

        Raises:
            ValueError: if the two belong to different kernels.
        """
        self._require_same_space(other)
        return (self.coefficients.conj() * other(self.x)).sum()

    def norm(self) -> Tensor:
        """The norm of the RKHS.

        Returns:
            ‖F‖, a real tensor with no axes.

        Raises:
            NotPositiveDefinite: if ⟨F, F⟩ is negative, as the kernel is not positive.
        """
        products = self.coefficients.conj() * self(self.x)
        if products.sum().real < -1e-6 * products.abs().sum():
            raise NotPositiveDefinite("The kernel is not positive, so the element has no norm.")
        return products.sum().real.clamp_min(0).sqrt()

    def __add__(self, other: "Element") -> "Element":
        self._require_same_space(other)
        if torch.equal(self.x, other.x):
            return Element(self.kernel, self.x, self.coefficients + other.coefficients)
        coefficients = torch.cat([self.coefficients, other.coefficients])
        return Element(self.kernel, torch.cat(same_width([self.x, other.x])), coefficients)

    def __mul__(self, factor: complex | Tensor) -> "Element":
        return Element(self.kernel, self.x, factor * self.coefficients)

    __rmul__ = __mul__

    def __neg__(self) -> "Element":
        return -1 * self

    def __sub__(self, other: "Element") -> "Element":
        return self + -other


class Kaczmarz(NamedTuple):
    """What `kaczmarz` returns.

    Attributes:
        function: the last iterate.
        steps: the RKHS norm of each step, (sweeps, n).
        residual: ‖y - G c‖ / ‖y‖, for the Gram matrix G and the iterate's coefficients c.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation
        >>> dilation.kaczmarz(RBFKernel(), [0.0, 2.0], [1.0, 3.0], sweeps=4).steps.shape
        torch.Size([4, 2])
    """

    function: Element
    steps: Tensor  # the RKHS norm of each step, (sweeps, n)
    residual: float  # ‖y - G c‖ / ‖y‖


@torch.no_grad()
def kaczmarz(kernel: Kernel, x: ArrayLike, y: ArrayLike, *, sweeps: int = 100) -> Kaczmarz:
    """Approaches the interpolant of y, (n, d), by projecting onto one point's values at a time.

    A step is c_i += K(x_i, x_i)⁺ (y - G c)_i, block Gauss-Seidel. It multiplies the error by
    I - P_i, so the squared norms of the steps and of the last error sum to that of the solution.

    Args:
        kernel: a positive kernel with d outputs.
        x: points, (n,) or (n, p).
        y: the values there, (n, d), without gaps.
        sweeps: how many times to pass through all the points. It never stops early.

    Returns:
        The function, the size of each step, and the relative residual.

    Raises:
        ValueError: if x is empty, or y is not finite or has another shape.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation
        >>> found = dilation.kaczmarz(RBFKernel(), [0.0, 2.0], [1.0, 3.0], sweeps=5)
        >>> round(found.function([2.0]).item(), 6), found.residual < 1e-6
        (3.0, True)
    """
    if sweeps < 0:
        raise ValueError(f"sweeps must not be negative, but is {sweeps}.")
    kernel = frozen(kernel, x)
    points = sample_points(kernel, x)
    terms = kernel.terms(points, points)
    targets = as_vectors(y, "y", points, terms[0].shape[1])[..., None]
    blocks = point_blocks(kernel, points)
    inverses = generalised_inverse(blocks)
    columns = [[t.select(slice(None), slice(i, i + 1)) for t in terms] for i in range(len(points))]
    residual = targets.to(torch.promote_types(targets.dtype, blocks.dtype), copy=True)
    coefficients, steps = torch.zeros_like(residual), points.new_zeros(sweeps, len(points))
    for sweep in range(sweeps):
        for i, column in enumerate(columns):
            step = mm(inverses[i], residual[i])
            steps[sweep, i] = (residual[i].conj() * step).sum().real.clamp_min(0).sqrt()
            coefficients[i] += step
            residual -= total(term.matmul(step[None]) for term in column)
    miss = (residual.norm() / targets.norm().clamp_min(1e-300)).item()
    return Kaczmarz(Element(kernel, points, coefficients), steps, miss)
