"""Dense building blocks for real and complex tensors."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._utils.arrays import correlation, deviations

_LEAF = 256  # below this size one LAPACK call beats splitting into matrix products


class NotPositiveDefinite(torch.linalg.LinAlgError):
    """A covariance is singular or indefinite to working precision.

    It is also raised if a kernel gives NaN or infinity, and if `Inducing` or `Iterative` meets
    values without noise. The exact solvers first try jitter on a finite covariance.
    """


def jitters(dtype: torch.dtype) -> tuple[float, ...]:
    """The relative amounts tried on the diagonal of a singular covariance, in order."""
    if dtype.to_real() == torch.float64:
        return 0.0, 1e-12, 1e-10, 1e-8, 1e-6
    return 0.0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2


def slices(count: int, step: int) -> Iterator[slice]:
    """Consecutive slices that cover range(count); one empty slice if there is nothing to cover."""
    step = max(step, 1)
    return (slice(start, min(start + step, count)) for start in range(0, max(count, 1), step))


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def squared_modulus(value: Tensor) -> Tensor:
    return value.real.square() + value.imag.square() if value.is_complex() else value.square()


def by_parts(operation: Callable[[Tensor], Tensor], rhs: Tensor, *, real: bool) -> Tensor:
    """A linear `operation` on the columns of `rhs`; a real one sees each complex column as two."""
    if not real:
        return operation(rhs.to(rhs.dtype.to_complex()))
    if not rhs.is_complex():
        return operation(rhs)
    parts = operation(torch.view_as_real(rhs.resolve_conj()).flatten(-2))
    return torch.view_as_complex(parts.unflatten(-1, (rhs.shape[-1], 2)).contiguous())


def mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where one may be real and the other complex."""
    if left.is_complex() == right.is_complex():
        return left @ right
    if left.is_complex():
        return mm(right.mT, left.mT).mT
    return by_parts(left.matmul, right, real=True)


def sandwich(outer: Tensor, inner: Tensor) -> Tensor:
    """outer · inner · outer*."""
    return mm(mm(outer, inner), outer.mH)


def on_points(matrix: Tensor, values: Tensor) -> Tensor:
    """(matrix ⊗ I) applied to values of shape (..., n, d, k)."""
    return mm(matrix, values.flatten(-2)).unflatten(-1, values.shape[-2:])


def on_outputs(matrix: Tensor, values: Tensor) -> Tensor:
    """(I ⊗ matrix) applied to values of shape (..., n, d, k)."""
    n, _, k = values.shape[-3:]
    return mm(values.mT.flatten(-3, -2), matrix.mT).unflatten(-2, (n, k)).mT


def on_kronecker(factors: Sequence[Tensor], columns: Tensor) -> Tensor:
    """(A1 ⊗ A2 ⊗ ...) applied to columns (N, k)."""
    values = columns.reshape(*(factor.shape[1] for factor in factors), columns.shape[1])
    for factor in factors:  # each pass moves the axis it has dealt with to the back
        values = mm(values.flatten(1).T, factor.T).reshape(*values.shape[1:], len(factor))
    return values.flatten(1).T


def on_rows(blocks: Tensor, values: Tensor) -> Tensor:
    """A block diagonal matrix, given by one block or by n, applied to values (..., n, d, k)."""
    if blocks.shape[-2:] == (1, 1):  # multiples of the identity
        return blocks * values
    if blocks.shape[-3] == 1:
        return on_outputs(blocks[..., 0, :, :], values)
    return mm(blocks, values)


def sum_rows(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Row i of the result is the sum of the rows of `values` whose index is i."""
    return values.new_zeros(size, *values.shape[1:]).index_add_(0, index, values)


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor, from the lower triangle. A pivot at rounding level counts as failure."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    floor = 4 * torch.finfo(matrix.dtype).eps * diagonal(matrix).real
    if info.any() or not (diagonal(factor).real.square() > floor).all():
        raise NotPositiveDefinite("the covariance is not positive definite")
    return factor


def factor_logdet(factor: Tensor) -> Tensor:
    """log det(L L*), summed over any batch."""
    return 2 * diagonal(factor).real.log().sum()


def half_solve(factor: Tensor, rhs: Tensor, *, adjoint: bool = False) -> Tensor:
    """L⁻¹ rhs, or L⁻* rhs."""
    matrix = factor.mH if adjoint else factor
    return by_parts(
        lambda columns: torch.linalg.solve_triangular(matrix, columns, upper=adjoint),
        rhs,
        real=not factor.is_complex(),
    )


def factor_solve(factor: Tensor, rhs: Tensor) -> Tensor:
    """(L L*)⁻¹ rhs. Unlike `torch.cholesky_solve`, it does not copy the factor."""
    return half_solve(factor, half_solve(factor, rhs), adjoint=True)


def hermitian_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` when that is known to be Hermitian, in little over half the operations."""
    size = len(left)
    product = left.new_empty(size, size)
    for rows in slices(size, max(_LEAF // 2, size // 8)):
        torch.mm(left[rows], right[:, : rows.stop], out=product[rows, : rows.stop])
        product[: rows.start, rows] = product[rows, : rows.start].mH
    return product


def factor_inverse(factor: Tensor, out: Tensor | None = None) -> Tensor:
    """(L L*)⁻¹ by halving, which puts the work into matrix products.

    With L = [[A, 0], [B, C]] and S = B A⁻¹, the inverse is [[(AA*)⁻¹ + S*PS, -S*P], [-PS, P]],
    where P = (CC*)⁻¹. That is 0.7 n³ operations, at twice the speed of `torch.cholesky_inverse`.
    """
    size = len(factor)
    out = factor.new_empty(size, size) if out is None else out
    if size <= _LEAF:
        return out.copy_(torch.cholesky_inverse(factor))
    top, bottom = slice(size // 2), slice(size // 2, size)
    factor_inverse(factor[top, top], out[top, top])
    factor_inverse(factor[bottom, bottom], out[bottom, bottom])
    shear = torch.linalg.solve_triangular(
        factor[top, top], factor[bottom, top], upper=False, left=False
    ).neg_()
    torch.mm(out[bottom, bottom], shear, out=out[bottom, top])
    out[top, bottom] = out[bottom, top].mH
    out[top, top] += hermitian_product(shear.mH, out[bottom, top])
    return out


def semidefinite_root(matrix: Tensor, variances: Tensor | None = None) -> Tensor:
    """A differentiable R with R R* = matrix, up to the least jitter that lets it exist.

    Jitter is relative to `variances`, by default the diagonal. Where they are zero, so is R.
    """
    variances = (diagonal(matrix).real if variances is None else variances).detach()
    certain = variances == 0
    for jitter in (0.0, 16 * torch.finfo(matrix.dtype).eps, *jitters(matrix.dtype)[1:]):
        shifted = matrix.clone()
        diagonal(shifted).add_(jitter * variances + certain)
        factor, info = torch.linalg.cholesky_ex(shifted)
        if not info.any():
            return factor * ~certain[..., None] if certain.any() else factor
    raise NotPositiveDefinite(
        "The covariance is not positive semidefinite, so it has no root and no draws. "
        "Check that the kernel is valid."
    )


def generalised_inverse(covariance: Tensor) -> Tensor:
    """The pseudoinverse at unit variances, so that a small output does not count as rounding."""
    scale = deviations(covariance)[..., None]
    rtol = 500 * torch.finfo(covariance.dtype).eps
    return torch.linalg.pinv(correlation(covariance), rtol=rtol, hermitian=True) / scale / scale.mT


def white_noise(*shape: int, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Standard normal values of the dtype of `like`: circular with E|z|² = 1 if it is complex."""
    device = like.device if generator is None else generator.device
    return torch.randn(shape, dtype=like.dtype, device=device, generator=generator).to(like.device)


def real_form(matrix: Tensor) -> Tensor:
    """R(M): each entry a + ib becomes the block [[a, -b], [b, a]]."""
    a, b = matrix.real, matrix.imag if matrix.is_complex() else torch.zeros_like(matrix)
    rows = torch.stack([a, -b], -1).flatten(-2), torch.stack([b, a], -1).flatten(-2)
    return torch.stack(rows, -2).flatten(-3, -2)
