import numpy as np
import pytest
import torch

import opgp
from opgp import kernels
from tests.catalogue import normal
from tests.reference import assert_close, assert_same_gradients, matern


def grid(rows, columns):
    sites = [(r, c) for r in range(rows) for c in range(columns)]
    pairs = [(i, j) for j, b in enumerate(sites) for i, a in enumerate(sites[:j])]
    return np.array(sites), np.array(
        [p for p in pairs if np.hypot(*np.subtract(sites[p[0]], sites[p[1]])) == 1]
    )


def reference(kernel, sites, edges, x1, x2):
    """From the definition, for a square lattice and a radius of 1."""
    middles = {tuple(sites[edge].mean(0)): e for e, edge in enumerate(edges)}
    orbit = {(0, 0): 0, (0.5, 0.5): 1, (0, 1): 2, (1, 0): 3}
    places = sorted({(a * u, b * v) for u, v in orbit for a in (1, -1) for b in (1, -1)})

    def patches(x, a, b):
        rows = []
        for edge in edges:
            along, middle = np.subtract(*sites[edge]), sites[edge].mean(0)
            at = [tuple(middle + a * u * along + b * v * along[::-1]) for u, v in places]
            rows.append(
                torch.stack([x[:, middles[p]] if p in middles else 0 * x[:, 0] for p in at])
            )
        return torch.stack(rows).permute(2, 0, 1).flatten(0, 1)

    lengths = kernel.lengthscale[[orbit[abs(u), abs(v)] for u, v in places]]
    left = patches(x1, 1, 1)
    parts = [matern(left, patches(x2, a, b), lengths, kernel.nu) for a in (1, -1) for b in (1, -1)]
    same = (x1[:, None] == x2).all(-1).double()
    return kernel.outputscale * sum(parts) / 4 + kernel.remainder * same.kron(torch.eye(len(edges)))


@pytest.mark.parametrize("nu", [1.5, 2.5])
def test_values_and_gradients_match_the_definition(nu):
    sites, edges = grid(3, 4)
    kernel = kernels.Lattice(sites, edges, radius=1, nu=nu).double()
    kernel.lengthscale = [2.0, 3.0, 4.0, 5.0]
    x1, x2 = normal(14, 17).requires_grad_(), normal(3, 17)
    for other in x1, x2:
        actual, expected = (
            kernel.gram(x1, other).to_dense(),
            reference(kernel, sites, edges, x1, other),
        )
        assert_close(actual, expected)
        weights = normal(*expected.shape)
        leaves = [x1, *kernel.parameters()]
        assert_same_gradients((weights * actual).sum(), (weights * expected).sum(), leaves)
    opgp.testing.check_kernel(kernel, x2)


HONEYCOMB = np.exp(1j * np.pi / 3 * np.arange(6))
LATTICES = {
    "chain": (np.arange(5.0)[:, None] * [1, 0], [[0, 1], [1, 2], [2, 3], [3, 4]]),
    "crossing": (grid(2, 3)[0], [*grid(2, 3)[1].tolist(), [0, 4], [1, 3], [1, 5], [2, 4]]),
    "hexagon": (
        np.column_stack([HONEYCOMB.real, HONEYCOMB.imag]),
        [[i, (i + 1) % 6] for i in range(6)],
    ),
}


@pytest.mark.parametrize("name", LATTICES)
def test_units_rotations_mirrors_and_edge_directions_change_nothing(name):
    sites, edges = map(np.array, LATTICES[name])
    moved = 3.7 * sites @ [[np.cos(1), np.sin(1)], [np.sin(1), -np.cos(1)]] + 5
    flipped = np.where(np.arange(len(edges))[:, None] % 2, edges, edges[:, ::-1])
    x, grams = normal(3, len(edges)), []
    for kernel in kernels.Lattice(sites, edges), kernels.Lattice(moved, flipped):
        kernel.double().lengthscale = 2 + torch.arange(len(kernel.lengthscale))
        grams.append(kernel.gram(x).to_dense())
    assert_close(*grams)
    assert_close(grams[0], grams[0].T)
    assert torch.linalg.eigvalsh(grams[0])[0] > 0


@pytest.mark.parametrize(
    ("edges", "message"),
    [([[0, 9]], r"edges\[0, 1\] is 9"), ([[0, 1], [1, 0]], "twice"), ([[1, 1]], "same position")],
)
def test_bad_edges(edges, message):
    with pytest.raises(ValueError, match=message):
        kernels.Lattice(range(3), edges)


def test_lines_and_fading():
    x1, x2, omega = normal(5, 2), normal(4, 2), torch.tensor([[1.0, -2.0], [0.0, 3.0]]).double()
    lag = (x1[:, None] - x2) @ omega.T
    expected = (1 + 2 * lag[..., 0].cos() + 5 * lag[..., 1].cos()) / 8
    assert_close(kernels.Lines(omega, [1, 2, 5])(x1, x2).to_dense(), expected)
    fading = kernels.Fading(1, 3)
    fading.raw_rate.data += 1
    x = torch.tensor([-9.0, 1, 2, 3, 9]).double()
    assert_close(fading(x, diag=True).log(), torch.tensor([3.0, 3, 0, -3, -3]).double())
