"""Recurrences along the first axis, in a number of torch calls logarithmic in its length.

The matrices are tiny and many. The tiniest are stored with the first axis innermost and multiplied
entry by entry, which is several times faster than a batched BLAS call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .matrices import diagonal, mm

Elements = tuple[Tensor, ...]

_TINY = 3


def empty(like: Tensor, *shape: int) -> Tensor:
    """Laid out for `product`."""
    if max(shape[-2:]) > 2 * _TINY:
        return like.new_empty(shape)
    return like.new_empty(*shape[1:], shape[0]).movedim(-1, 0)


def arranged(values: Tensor) -> Tensor:
    return empty(values, *values.shape).copy_(values)


def shifted(first: Tensor, rest: Tensor) -> Tensor:
    """`first` followed by all of `rest` but its last."""
    result = empty(rest, *rest.shape)
    result[0], result[1:] = first, rest[:-1]
    return result


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`."""
    inner = left.shape[-1]
    if inner > 1 and (inner > _TINY or max(left.shape[-2], right.shape[-1]) > 2 * _TINY):
        return mm(left, right)
    result = left[..., :1] * right[..., :1, :]
    for k in range(1, inner):
        result.addcmul_(left[..., k, None], right[..., k, None, :])
    return result


def around(outer: Tensor, inner: Tensor) -> Tensor:
    """outer · inner · outer*."""
    return product(product(outer, inner), outer.mH)


def _scan(
    elements: Elements,
    start: Tensor,
    combine: Callable[[Elements, Elements], Elements],
    apply: Callable[[Elements, Tensor], Tensor],
) -> Tensor:
    """The state after each element. Neighbours are combined, and the shorter scan filled in."""
    n = len(elements[0])
    first = apply(tuple(part[:1] for part in elements), start)
    if n == 1:
        return first
    pairs = combine(*(tuple(part[i : n - 1 + i : 2] for part in elements) for i in (0, 1)))
    odd = _scan(pairs, start, combine, apply)
    states = empty(odd, n, *odd.shape[1:])
    states[:1], states[1::2] = first, odd
    if n > 2:
        states[2::2] = apply(tuple(part[2::2] for part in elements), odd[: (n - 1) // 2])
    return states


def _linear(
    act: Callable[[Tensor, Tensor], Tensor],
    matrices: Tensor,
    inputs: Tensor,
    start: Tensor | None,
    reverse: bool,
) -> Tensor:
    def apply(element: Elements, state: Tensor) -> Tensor:
        return act(element[0], state) + element[1]

    def combine(first: Elements, second: Elements) -> Elements:
        return product(second[0], first[0]), apply(second, first[1])

    start = torch.zeros_like(inputs[0]) if start is None else start
    if reverse:
        return _scan((matrices.flip(0), inputs.flip(0)), start, combine, apply).flip(0)
    return _scan((matrices, inputs), start, combine, apply)


def vector_scan(
    matrices: Tensor, inputs: Tensor, start: Tensor | None = None, *, reverse: bool = False
) -> Tensor:
    """x_t = F_t x_(t-1) + b_t; or with x_(t+1), if `reverse`. It is differentiable."""
    return _linear(product, matrices, inputs, start, reverse)


def matrix_scan(
    matrices: Tensor, inputs: Tensor, start: Tensor | None = None, *, reverse: bool = False
) -> Tensor:
    """X_t = F_t X_(t-1) F_t* + G_t."""
    return _linear(around, matrices, inputs, start, reverse)


def _damped(covariance: Tensor, information: Tensor, rhs: Tensor) -> Tensor:
    """(I + covariance · information)⁻¹ rhs."""
    matrix = product(covariance, information)
    diagonal(matrix).add_(1)
    if matrix.shape[-1] == 1:
        return rhs / matrix
    if matrix.shape[-1] > 2:
        return torch.linalg.solve_ex(matrix, rhs).result
    adjugate = -matrix
    diagonal(adjugate).copy_(diagonal(matrix).flip(-1))
    return product(adjugate, rhs) / product(matrix[..., :1, :], adjugate[..., :1])


def riccati_scan(transition: Tensor, added: Tensor, information: Tensor, start: Tensor) -> Tensor:
    """P_t = A_t (I + P_(t-1) J_t)⁻¹ P_(t-1) A_t* + C_t: the covariances of a Kalman filter.

    Such maps compose to one of the same form (Särkkä and García-Fernández 2021).
    """

    def apply(element: Elements, state: Tensor) -> Tensor:
        a, c, j = element
        return around(a, _damped(state, j, state.expand(j.shape))) + c

    def combine(first: Elements, second: Elements) -> Elements:
        (a, c, j), (a2, c2, j2) = first, second
        both = empty(a, *a.shape[:-1], 2 * a.shape[-1])
        both[..., : a.shape[-1]], both[..., a.shape[-1] :] = a, c
        through, spread = _damped(c, j2, both).chunk(2, -1)
        return (
            product(a2, through),
            around(a2, spread) + c2,
            product(through.mH, product(j2, a)) + j,
        )

    return _scan((transition, added, information), start, combine, apply)
