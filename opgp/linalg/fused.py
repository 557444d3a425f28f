"""A stationary kernel times a matrix on CUDA, forming each tile in registers. It imports Triton."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

WIDEST = 64
"""Columns of the values in one tile, at most."""


@triton.jit
def _product(  # type: ignore[no-untyped-def]
    left,
    right,
    values,
    out,
    n,
    m,
    k,
    P: tl.constexpr,
    TWICE_NU: tl.constexpr,  # 0 for the RBF
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((ROWS, WIDTH), dtype=out.dtype.element_ty)
    for start in range(0, m, STEP):
        others = start + tl.arange(0, STEP).to(tl.int64)
        squares = tl.zeros((ROWS, STEP), dtype=out.dtype.element_ty)
        for p in tl.static_range(P):
            a = tl.load(left + rows * P + p, mask=rows < n, other=0.0)
            b = tl.load(right + others * P + p, mask=others < m, other=0.0)
            gap = a[:, None] - b[None, :]
            squares += gap * gap
        if TWICE_NU == 0:
            tile = tl.exp(-0.5 * squares)
        else:
            r = tl.sqrt(squares)
            tile = tl.exp(-r)
            if TWICE_NU == 3:
                tile *= 1 + r
            if TWICE_NU == 5:
                tile *= 1 + r + squares / 3
        inside = (others[:, None] < m) & (columns[None, :] < k)
        part = tl.load(values + others[:, None] * k + columns[None, :], mask=inside, other=0.0)
        total += tl.dot(tile, part, input_precision=PRECISION)
    inside = (rows[:, None] < n) & (columns[None, :] < k)
    tl.store(out + rows[:, None] * k + columns[None, :], total, mask=inside)


def settings(p: int, k: int, nu: float, dtype: torch.dtype) -> dict[str, int | str]:
    """The compile-time arguments. Three TF32 products have the accuracy of single precision."""
    single = dtype == torch.float32
    return {
        "P": p,
        "TWICE_NU": 0 if nu == math.inf else round(2 * nu),
        "PRECISION": "tf32x3" if single else "ieee",
        "ROWS": 128 if single else 64,
        "STEP": 32,
        "WIDTH": min(max(triton.next_power_of_2(k), 16), WIDEST),
    }


def fused_product(left: Tensor, right: Tensor, values: Tensor, nu: float) -> Tensor:
    """k(|left_i - right_j|) @ values, for real tensors (n, p), (m, p) and (m, k). No gradient."""
    (n, p), (m, k) = left.shape, values.shape
    out, options = values.new_empty(n, k), settings(p, k, nu, values.dtype)
    grid = triton.cdiv(n, options["ROWS"]), triton.cdiv(k, options["WIDTH"])
    inputs = (tensor.contiguous() for tensor in (left, right, values))
    with torch.cuda.device_of(out):
        _product[grid](*inputs, out, n, m, k, **options)
    return out
