"""The Triton kernel, and what takes its place. Without a GPU, Triton's interpreter runs it."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from opgp.solvers import Iterative, products
from tests.catalogue import normal, points, problem
from tests.reference import assert_close, matern

pytest.importorskip("triton")


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, math.inf])
@pytest.mark.parametrize(
    ("dtype", "k", "tolerance"), [(torch.float32, 3, 1e-5), (torch.float64, 70, 1e-12)]
)
def test_the_fused_product(cuda, nu, dtype, k, tolerance):
    from opgp.linalg.fused import fused_product

    n, m = (1000, 777) if torch.cuda.is_available() else (131, 45)
    a, b, v = normal(n, 4), normal(m, 4), normal(m, k)
    found = fused_product(*(tensor.to("cuda", dtype) for tensor in (a, b, v)), nu)
    lengthscale = 1 if nu == math.inf else (2 * nu) ** 0.5
    assert_close(found.cpu(), matern(a, b, lengthscale, nu) @ v, tolerance)


@pytest.fixture
def report_of(cuda):
    """Checks a posterior on CUDA against the dense one. Triton is tried afresh."""

    def solve(kernel):
        case, x = problem(kernel, "complete", complex=True), points(3)
        solver = Iterative(tolerance=1e-10, rank=6)
        posterior = copy.deepcopy(case.prior.given(case.data, solver=solver)).cuda()
        with torch.no_grad():
            assert_close(posterior.predict(x).mean.cpu(), case.dense.predict(x)[0], 1e-6)
        return posterior.report.reason

    products._obstacle.cache_clear()
    yield solve
    products._obstacle.cache_clear()


@pytest.mark.parametrize(
    ("kernel", "method"),
    [("coregionalization", "fused"), ("shared coupling", "fused"), ("subclass", "tiled")],
)
def test_stationary_kernels_take_the_fused_product(report_of, kernel, method):
    assert report_of(kernel).endswith(f"{method} product")


def test_without_a_c_compiler_the_product_is_tiled(report_of):
    with mock.patch("opgp.linalg.fused._product") as kernel:
        launch = kernel.__getitem__.return_value
        launch.side_effect = RuntimeError("Failed to find C compiler.\nPlease specify CC.")
        reasons = report_of("separable"), report_of("separable")
    assert all("tiled product" in r and "Failed to find C compiler.)" in r for r in reasons)
    assert launch.call_count == 1


def test_without_triton_the_product_is_tiled(report_of):
    with mock.patch.dict(sys.modules, {"opgp.linalg.fused": None}):
        assert "tiled product, as Triton cannot run here (ModuleNot" in report_of("separable")


def test_on_rocm_the_product_is_tiled(report_of):
    with mock.patch("torch.version.hip", "6.4"):
        reason = report_of("separable")
    assert "tiled product" in reason and "ROCm" in reason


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


def test_the_fused_product_compiles_for_an_h100(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", COMPILED], env=env, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
