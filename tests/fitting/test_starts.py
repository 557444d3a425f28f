"""Slopes, means and periods are found in any units and any form of table."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import means
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("origin", [0, 1990, 1.7e9])
@pytest.mark.parametrize(
    "kernel", [LinearKernel, lambda: ScaleKernel(LinearKernel()) + MaternKernel()]
)
def test_a_linear_kernel_finds_the_line_wherever_the_origin_is(kernel, origin):
    t = np.arange(40.0)
    model = opgp.fit(origin + t[:30], 500 + 8 * t[:30] + noise(30), kernel=kernel())
    law = model.predict(origin + t[30:])
    errors = np.abs(law.mean.numpy() - 500 - 8 * t[30:])
    assert errors.max() < 2 and (errors < 3 * law.stddev.numpy()).all()


def test_only_the_columns_of_a_linear_summand_get_a_slope():
    x = noise(40, 3) + np.array([2000, 0, 2000])
    y = 3 * x[:, 2] + x[:, 1] + 0.01 * np.cos(1000 * x[:, 0])
    model = opgp.fit(x, y, kernel=RBFKernel(active_dims=[0]) + LinearKernel(active_dims=[1, 2]))
    assert model.coefficients.names == ("intercept", "x1", "x2")
    assert model.coefficients.estimate[1:].tolist() == pytest.approx([1, 3], abs=0.01)


def test_gpytorchs_linear_mean_does_not_depend_on_the_origin():
    x = np.random.default_rng(1).uniform(0, 1000, (60, 2))
    slopes = np.array([[0.01, -0.03], [-0.02, 0.005]])
    y = x @ slopes + np.sin(x / 100) + 0.2 * noise(60, 2)
    mean = means.MultitaskMean(means.LinearMean(2), 2)
    near, far = (
        opgp.fit(x + origin, y, kernel=MaternKernel(), mean=mean, average=False)
        for origin in (0, np.array([5e5, 6e6]))
    )
    assert (near.loo().mean - far.loo().mean).abs().max() < 0.02
    found = torch.cat([part.weights for part in far.mean.function.base_means], 1)
    assert np.abs(found.detach().numpy() - slopes).max() < 0.002


def test_a_sum_learns_the_mean_if_any_summand_allows_it():
    x = np.linspace(0, 12, 50)
    y = np.column_stack([1000 + np.sin(x), np.cos(x) - 300]) + 0.05 * noise(50, 2)
    learned = kernels.Separable(MaternKernel(), opgp.Covariance(2))
    fixed = kernels.Separable(ScaleKernel(RBFKernel()), np.eye(2))
    model = opgp.fit(x, y, kernel=learned + fixed)
    assert model.predict([1e4]).mean[0].tolist() == pytest.approx([1000, -300], abs=1)
    scaling = kernels.as_operator_kernel(ScaleKernel(fixed + learned)).output_scaling
    assert scaling == "each"
    assert (fixed + learned.congruence(torch.eye(2))).output_scaling == "none"


def test_periods_are_started_for_long_tables():
    t = np.arange(120.0)
    y = np.concatenate([np.sin(2 * np.pi * t / 11), 50 + np.cos(2 * np.pi * t / 11)])
    table = pd.DataFrame({"t": [*t, *t], "which": 120 * ["a"] + 120 * ["b"]})
    table = table.assign(y=y + 0.2 * noise(240)).sample(frac=0.8, random_state=0)
    model = opgp.fit(table[["t", "which"]], table["y"], task="which", kernel=PeriodicKernel())
    assert model.kernel.base_kernel.period_length.item() == pytest.approx(11, abs=0.05)
