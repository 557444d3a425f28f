"""The Triton kernel without a GPU: run by Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

INTERPRETED = """
import math, torch
from opgp.solvers.products import Gram
from opgp.solvers.rows import Rows
from opgp.solvers.workers import Workers
from opgp.solvers import Iterative
from opgp.linalg.fused import fused_product
from tests.catalogue import normal, problem
from tests.reference import assert_close, matern

for nu in 0.5, 1.5, 2.5, math.inf:
    for dtype, k, tolerance in (torch.float64, 70, 1e-12), (torch.float32, 3, 1e-5):
        a, b, v = normal(131, 3), normal(45, 3), normal(45, k)
        found = fused_product(a.to(dtype), b.to(dtype), v.to(dtype), nu)
        lengthscale = 1 if nu == math.inf else (2 * nu) ** 0.5
        assert_close(found, matern(a, b, lengthscale, nu) @ v, tolerance)
for name in "coregionalization", "shared coupling":
    case, v = problem(name, "complete", complex=True), normal(20, 3, 2, complex=True)
    gram = Gram(Rows(case.prior.problem(case.data), Iterative()), Workers(False))
    assert_close(gram.fused(v), gram.tiled(v), 1e-12)
    dense = case.dense.gram(case.data.x, case.data.x)
    assert_close(gram.fused(v).reshape(60, 2), dense @ v.view(60, 2))
"""

COMPILED = """
import torch, triton
from triton.backends.compiler import GPUTarget
from opgp.linalg import fused

for dtype, name in (torch.float32, "*fp32"), (torch.float64, "*fp64"):
    options = fused.settings(4, 16, 2.5, dtype)
    types = [name] * 4 + ["i32"] * 3 + ["constexpr"] * len(options)
    signature = dict(zip(fused._product.arg_names, types))
    source = triton.compiler.ASTSource(fused._product, signature, options)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


@pytest.mark.parametrize(
    ("script", "interpret"), [(INTERPRETED, "1"), (COMPILED, "0")], ids=["runs", "compiles"]
)
def test_the_fused_product(script, interpret, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
