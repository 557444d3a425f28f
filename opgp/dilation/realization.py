"""Transfer realizations of a pair of signed kernels with K = T* L T."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike, require_finite
from ..kernels import OperatorKernel, Signed
from ..linalg.matrices import identity, mm, white_noise
from ..linalg.spectrum import NEGLIGIBLE, TOLERANCE, dense_matrix
from ..linalg.terms import common_dtype
from ..operators import LinearMap
from .factor import Dilation, HypothesisError, dilate
from .rkhs import as_values, frozen, sample_points

Parts = tuple[OperatorKernel, OperatorKernel]
"""The positive and the negative part of a signed kernel."""


class CoupledDraws(NamedTuple):
    """What `Realization.sample` returns. In every draw, k1 + T* l2 = k2 + T* l1.

    Attributes:
        k1: draws of the process of K1, (count, n, d).
        k2: those of K2, (count, n, d).
        l1: those of L1, (count, n, e).
        l2: those of L2, (count, n, e).

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> signed = 2 * kernel - kernel
        >>> found = dilation.realize(signed, signed, 1.0, x)
        >>> found.sample(5).k1.shape
        torch.Size([5, 3, 2])
    """

    k1: Tensor
    k2: Tensor
    l1: Tensor
    l2: Tensor


class Diagnosis(NamedTuple):
    """What `Realization.diagnose` returns, for each point s of the sample.

    Attributes:
        smallest_singular_value: of Δ(s), over the norm of V_L2(s), (n,).
        residual: the size of V_K1(s) - T12(s) V_K2(s) in its worst column, relative to that column
            of [V_K2(s); V_L1(s) T], (n,).

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> signed = 2 * kernel - kernel
        >>> found = dilation.realize(signed, signed, 1.0, x)
        >>> found.diagnose().residual.shape
        torch.Size([3])
    """

    smallest_singular_value: Tensor  # of Δ(s), over the norm of V_L2(s)
    residual: Tensor  # V_K1(s) - T12(s) V_K2(s) against [V_K2(s); V_L1(s) T], in the worst column


class _Feedback(NamedTuple):
    gain: Tensor  # B V_L1(s) Δ(s)⁺, as two factors of inner size d
    inverse: Tensor
    smallest: Tensor
    obstruction: Tensor  # the relative size of B V_L1(s) (I - Δ⁺Δ) T
    scale: Tensor


@dataclass(frozen=True, repr=False)
class Realization:
    """The partial isometry W = [[A, B], [C, D]] with W [V_K2; V_L1 T] = [V_K1; V_L2 T].

    `realize` makes it. K has d outputs and L has e. Each space H(·) is held in the coordinates of
    its dilation, so a map between two of them has as many rows and columns as those have rows.

    Attributes:
        k1: the dilation of K1.
        k2: that of K2.
        l1: that of L1.
        l2: that of L2.
        T: the matrix with K = T* L T, (e, d).
        initial: orthonormal columns that span the initial space of W.
        final: their images, so that W = final · initial*.
        residual: ‖W X - Y‖ / ‖Y‖ for those two stacks. It is at rounding level unless the Gram
            matrices have eigenvalues near the cut of 1e-13; W is a partial isometry regardless.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> signed = 2 * kernel - kernel
        >>> found = dilation.realize(signed, signed, 1.0, x)
        >>> found.W.shape, found.A.shape
        (torch.Size([12, 12]), torch.Size([6, 6]))
    """

    k1: Dilation
    k2: Dilation
    l1: Dilation
    l2: Dilation
    T: Tensor
    initial: Tensor  # W = final · initial*, both with orthonormal columns
    final: Tensor
    residual: float

    @classmethod
    def of(
        cls, k1: Dilation, k2: Dilation, l1: Dilation, l2: Dilation, transform: Tensor, gram: Tensor
    ) -> "Realization":
        """Builds W from four dilations on one sample, unchecked. `realize` checks them first.

        Args:
            k1: the dilation of K1.
            k2: that of K2.
            l1: that of L1.
            l2: that of L2.
            transform: T, (e, d).
            gram: the Gram matrix of K2 + T* L1 T, which must equal that of K1 + T* L2 T, (nd, nd).

        Returns:
            The realization.
        """

        def stack(top: Dilation, bottom: Dilation) -> Tensor:
            below = mm(bottom.dense().unflatten(1, (len(top.x), bottom.d)), transform)
            return torch.cat([top.dense(), below.flatten(1)])

        scales = _scales(gram, k1.d)
        x, y = stack(k2, l1) / scales, stack(k1, l2) / scales
        values, vectors = torch.linalg.eigh(gram / scales / scales[:, None])
        rank = min(int((values > TOLERANCE * values[-1]).sum()), len(x), len(y))
        directions = vectors.flip(1)[:, :rank]
        initial, final = (_isometric_factor(mm(side, directions)) for side in (x, y))
        residual = (mm(final, mm(initial.mH, x)) - y).norm() / y.norm().clamp_min(1e-300)
        return cls(k1, k2, l1, l2, transform, initial, final, residual.item())

    def __repr__(self) -> str:
        return f"Realization(rank={self.final.shape[1]}, residual={self.residual:.1e})"

    def _block(self, row: int, column: int) -> LinearMap:
        left = self.final.tensor_split([self.k1.V.shape[0]])[row]
        right = self.initial.tensor_split([self.k2.V.shape[0]])[column]
        return LinearMap.of(left) @ LinearMap.of(right).mH

    @property
    def W(self) -> LinearMap:
        """The whole lazy map, from H(K2) ⊕ H(L1) to H(K1) ⊕ H(L2)."""
        return LinearMap.of(self.final) @ LinearMap.of(self.initial).mH

    @property
    def A(self) -> LinearMap:
        """The block of W from H(K2) to H(K1)."""
        return self._block(0, 0)

    @property
    def B(self) -> LinearMap:
        """The block of W from H(L1) to H(K1)."""
        return self._block(0, 1)

    @property
    def C(self) -> LinearMap:
        """The block of W from H(K2) to H(L2)."""
        return self._block(1, 0)

    @property
    def D(self) -> LinearMap:
        """The block of W from H(L1) to H(L2)."""
        return self._block(1, 1)

    def delta(self, i: int) -> Tensor:
        """The matrix that the transfer function inverts, at s = x[i].

        Args:
            i: the position of a point in the sample x.

        Returns:
            Δ(s) = V_L2(s) - D V_L1(s), (rank of L2, e).
        """
        return self.l2.at(i) - self.D @ self.l1.at(i)

    def _feedback(self, k2: Tensor, l1: Tensor, l2: Tensor) -> _Feedback:
        """For batches of the values V(s), (m, r, d)."""
        units = _units(l2)  # each output is judged at its own scale
        delta, size = l2 - self.D @ l1, _norms(l2 / units)
        left, singular, right = torch.linalg.svd(delta / units, full_matrices=False)
        # Δ is a difference, so its rounding error has the scale of V_L2 and not its own.
        keep = singular > 1e-7 * size[:, None]
        inverse = (right.mH * torch.where(keep, 1 / singular, 0)[:, None]) @ left.mH / units.mT
        gain = self.B @ l1
        lost = mm(mm(gain, identity(l2.shape[-1], delta) - inverse @ delta), self.T)
        scale = _units(torch.cat([k2, mm(l1, self.T)], 1))
        injective = singular.shape[1] == l2.shape[-1]
        smallest = singular[:, -1] / size.clamp_min(1e-300) if injective else torch.zeros_like(size)
        return _Feedback(gain, inverse, smallest, _worst(lost / scale), scale)

    def _checked(self, feedback: _Feedback, name: str) -> _Feedback:
        worst = feedback.obstruction.argmax()
        if (amount := feedback.obstruction[worst].item()) > 1e-6:
            raise HypothesisError(
                f"Δ has no left inverse at {name.format(worst)}: its smallest singular value is "
                f"{feedback.smallest[worst]:.3g} of ‖V_L2‖, and T12 V_K2 would miss V_K1 by a "
                f"fraction {amount:.3g}. Adding one kernel to both parts of L may give it one.",
                "left inverse",
                amount,
            )
        return feedback

    def _transfer(self, values: list[Tensor], name: str) -> LinearMap:
        feedback = self._checked(self._feedback(*values), name)
        return self.A + LinearMap.of(feedback.gain[0]) @ LinearMap.of(feedback.inverse[0]) @ self.C

    def transfer(self, i: int) -> LinearMap:
        """T12(s) = A + B V_L1(s) Δ(s)⁺ C at s = x[i], lazy. T12(s) V_K2(s) = V_K1(s).

        Off the range of V_K2(s) it depends on the left inverse chosen, and it need not contract.

        Args:
            i: the position of a point in the sample x.

        Returns:
            T12(s), a map from H(K2) to H(K1).

        Raises:
            HypothesisError: if that identity fails because Δ(s) has no left inverse.
        """
        return self._transfer([v.at(i)[None] for v in (self.k2, self.l1, self.l2)], f"x[{i}]")

    def transfer_at(self, s: ArrayLike) -> LinearMap:
        """The transfer function at a new point.

        Args:
            s: one point, as a batch of one: (1,) or (1, p).

        Returns:
            T12(s), a lazy map from H(K2) to H(K1).

        Raises:
            HypothesisError: if the sample does not span s, or Δ(s) has no left inverse.
            ValueError: if s holds more than one point, or none.
        """
        values = [v.extend(s) for v in (self.k1, self.k2, self.l1, self.l2)][1:]
        if len(values[0]) != 1:
            raise ValueError(f"s must hold one point, but holds {len(values[0])}.")
        return self._transfer(values, "s")

    @cached_property
    def _outputs(self) -> tuple[Tensor, _Feedback]:
        """T12(s) V_K2(s) at every point, (n, r, d)."""
        k2, l1, l2 = map(_by_point, (self.k2, self.l1, self.l2))
        feedback = self._feedback(k2, l1, l2)
        return self.A @ k2 + mm(feedback.gain, mm(feedback.inverse, self.C @ k2)), feedback

    def diagnose(self) -> Diagnosis:
        """How near Δ is to losing its left inverse, and what that costs. It never raises.

        Returns:
            Two numbers for each point of the sample.
        """
        outputs, feedback = self._outputs
        return Diagnosis(feedback.smallest, _worst((outputs - _by_point(self.k1)) / feedback.scale))

    def respond(self, z: ArrayLike) -> Tensor:
        """The response of the system to inputs in H(K1). For white z it has covariance K1.

        Args:
            z: the inputs, (count, rank of K1).

        Returns:
            (T12(s) V_K2(s))* z at every point s of the sample, (count, n, d).

        Raises:
            HypothesisError: if Δ has no left inverse at some point.
            ValueError: if z has another shape.
        """
        outputs, feedback = self._outputs
        self._checked(feedback, "x[{}]")
        inputs = as_values(z, "z", outputs)
        if inputs.ndim != 2 or inputs.shape[1] != outputs.shape[1]:
            raise ValueError(
                f"z must have shape (count, {outputs.shape[1]}), not {tuple(inputs.shape)}."
            )
        flat = outputs.transpose(0, 1).flatten(1)
        return mm(inputs, flat.conj()).unflatten(1, (len(outputs), self.k1.d))

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> CoupledDraws:
        """Draws of the four processes, each with its own kernel, coupled through W.

        White noise Z drives K2 and L1. W Z, topped up to white noise, drives K1 and L2.

        Args:
            count: the number of draws.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            The draws on the sample: (count, n, d) for K1 and K2, and (count, n, e) for L1 and L2.
        """
        like = self.T.new_empty(0, dtype=common_dtype([self.T, self.initial, self.final]))
        source, fresh = (
            white_noise(len(side), count, like=like, generator=generator)
            for side in (self.initial, self.final)
        )
        target = fresh + mm(self.final, mm(self.initial.mH, source) - mm(self.final.mH, fresh))
        k2, l1 = source.T.tensor_split([self.k2.V.shape[0]], 1)
        k1, l2 = target.T.tensor_split([self.k1.V.shape[0]], 1)
        return CoupledDraws(
            self.k1.expand(k1), self.k2.expand(k2), self.l1.expand(l1), self.l2.expand(l2)
        )


def _by_point(dilation: Dilation) -> Tensor:
    return dilation.dense().unflatten(1, (len(dilation.x), dilation.d)).transpose(0, 1)


def _norms(matrices: Tensor) -> Tensor:
    return matrices.flatten(1).norm(dim=1)


def _worst(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=1).amax(1)


def _units(matrices: Tensor) -> Tensor:
    """The norm of each column, (m, 1, d); the largest in place of one that is zero to rounding."""
    norms = matrices.norm(dim=1, keepdim=True)
    largest = norms.amax(-1, keepdim=True).clamp_min(1e-300)
    return norms.where(norms > NEGLIGIBLE**0.5 * largest, largest)


def _scales(gram: Tensor, d: int) -> Tensor:
    """For each row of a Gram matrix, the deviation of its output."""
    return _units(gram.diagonal().abs().sqrt().view(1, -1, d))[0, 0].repeat(len(gram) // d)


def discrepancy(first: Tensor, second: Tensor, sizes: Tensor) -> float:
    """The largest difference of two Gram matrices, over the deviations of the outputs concerned.

    `sizes` holds the variances, (n, d). Rounding at the scale of the largest is not counted.
    """
    deviations = sizes.amax(0).sqrt().clamp_min(1e-150).repeat(len(sizes))
    gaps = ((first - second).abs() - NEGLIGIBLE * sizes.max()).clamp_min(0)
    return (gaps / deviations / deviations[:, None]).max().item()


def _isometric_factor(matrix: Tensor) -> Tensor:
    """The polar factor of a matrix whose columns are orthogonal up to rounding, longest first.

    Gram-Schmidt in that order finds it without letting the noise in the short columns disturb
    the long ones.
    """
    isometry, triangle = torch.linalg.qr(matrix)
    phases = triangle.diagonal().sgn()
    return isometry * phases.where(phases != 0, 1)


def as_transform(value: ArrayLike, x: Tensor, rows: int | None, columns: int) -> Tensor:
    """T as a matrix. A number stands for that multiple of the identity."""
    matrix = as_values(value, "T", x).detach()
    matrix = matrix * identity(columns, x) if matrix.ndim == 0 else matrix
    if matrix.ndim != 2 or matrix.shape[1] != columns or rows not in (None, len(matrix)):
        raise ValueError(
            f"T must have shape ({rows or 'e'}, {columns}), not {tuple(matrix.shape)}."
        )
    require_finite(matrix, "T", "it must be finite")
    return matrix


def signed_parts(kernel: Kernel, x: ArrayLike, name: str) -> Parts:
    kernel = frozen(kernel, x, name)
    if isinstance(kernel, Signed):
        return kernel.positive, kernel.negative
    return kernel, 0 * kernel


def common_gram(K: Parts, L: Parts, transform: Tensor, x: Tensor, tolerance: float) -> Tensor:
    """The Gram matrix of K2 + T* L1 T, once it is seen to equal that of K1 + T* L2 T."""
    first, second = (
        dense_matrix((top + bottom.congruence(transform)).terms(x, x))
        for top, bottom in ((K[1], L[0]), (K[0], L[1]))
    )
    sizes = first.diagonal().abs().maximum(second.diagonal().abs()).view(len(x), -1)
    if (gap := discrepancy(first, second, sizes)) > tolerance:
        raise HypothesisError(
            f"K ≠ T* L T on x: they differ by up to {gap:.3g} of the variance, where "
            f"tolerance={tolerance:g} is allowed.",
            "K = T* L T",
            gap,
        )
    return first


@torch.no_grad()
def realize(
    K: Kernel, L: Kernel, T: ArrayLike, x: ArrayLike, *, tolerance: float = 1e-9
) -> Realization:
    """Realizes K = K1 - K2 from L = L1 - L2 on the points x, in O((nd)³) time.

    Args:
        K: a signed kernel, `k1 - k2`. A positive kernel has the negative part zero.
        L: another signed kernel.
        T: (outputs of L, outputs of K), possibly singular, with K = T* L T. A number stands for
            that multiple of the identity.
        x: the sample, (n,) or (n, p).
        tolerance: for that identity, relative to each output's variance.

    Returns:
        The partial isometry W, with its blocks and its transfer function.

    Raises:
        HypothesisError: if K ≠ T* L T.
        ValueError: if x is empty, or T is not finite or has the wrong shape.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> L = 2 * kernel - kernel
        >>> dilation.realize(L.congruence([[1.0], [2.0]]), L, [[1.0], [2.0]], x).residual < 1e-8
        True
    """
    (k1, k2), (l1, l2) = signed_parts(K, x, "K"), signed_parts(L, x, "L")
    points = sample_points(k1, x, k2, l1, l2)
    transform = as_transform(T, points, l1.output_space(points).d, k1.output_space(points).d)
    gram = common_gram((k1, k2), (l1, l2), transform, points, tolerance)
    v1, v2, v3, v4 = (dilate(kernel, points) for kernel in (k1, k2, l1, l2))
    return Realization.of(v1, v2, v3, v4, transform, gram)
