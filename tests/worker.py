"""One process of tests/test_distributed.py: python -m tests.worker MODE FOLDER."""

import os
import sys
from pathlib import Path

import torch
from gpytorch.kernels import MaternKernel
from torch import distributed

import opgp
from opgp.solvers import products
from tests.catalogue import normal, points, problem


def results(shared):
    torch.manual_seed(0)
    solver, found = opgp.solvers.Iterative(tolerance=1e-10, rank=9, distributed=shared), []
    for kernel, data, complex in ("separable", "complete", False), ("subclass", "gaps", True):
        case = problem(kernel, data, n=23, complex=complex, inputs=True)
        density = case.prior.log_prob(case.data, solver=solver)
        law = case.prior.condition(case.data, solver=solver).predict(points(3))
        found += [density, law.mean, law.variance]
        found += torch.autograd.grad(
            density + law.variance.sum() + law.mean.real.sum(), case.leaves
        )
    x = points(15)
    model = opgp.fit(x, x.sum(1).sin() + 0.1 * normal(15), kernel=MaternKernel(), solver=solver)
    return [value.detach() for value in (*found, model.predict(x).mean)]


def main(mode, folder):
    distributed.init_process_group("gloo")
    rank, multiply = distributed.get_rank(), products.Gram.tiled
    products.tile_size = lambda device: 25
    if mode == "dies" and rank == 1:
        products.Gram.tiled = lambda *args: (multiply(*args), os._exit(3))
    if mode == "differs":
        data = opgp.Observations(points(5) + rank, normal(5), noise=0.1)
        solver = opgp.solvers.Iterative(distributed=True)
        opgp.GaussianProcess(MaternKernel()).log_prob(data, solver=solver)
    torch.save(results(True), Path(folder) / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
