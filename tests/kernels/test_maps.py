import pytest
import torch

import opgp
from opgp import dilation, kernels
from tests.catalogue import normal
from tests.reference import Dense, assert_close
from tests.tables import exact

TOLERANCE = 1e-9


def units(m):
    return torch.eye(m * m, dtype=torch.complex128).view(m * m, m, m)


def lowest(blocks):
    n, _, d, _ = blocks.shape
    return torch.linalg.eigvalsh(blocks.transpose(1, 2).reshape(n * d, n * d))[0].item()


def test_on_matrix_units_the_gram_matrix_is_the_choi_matrix():
    kraus = normal(2, 3, 4, complex=True)
    kraus = torch.cat([kraus, kraus[:1] - 2j * kraus[1:]])  # of Kraus rank 2

    def phi(x):
        return sum(a.mH @ x @ a for a in kraus)

    kernel = kernels.CompletelyPositive(kraus)
    choi = sum(torch.kron(unit, phi(unit)) for unit in units(3))
    assert_close(kernel.choi, choi, TOLERANCE)
    for twin in (kernel, kernels.CompletelyPositive.from_choi(choi, 3)):
        assert_close(twin.gram(units(3)).to_dense(), torch.block_diag(*3 * [choi]), TOLERANCE)
    assert dilation.dilate(kernel, units(3)).rank == 3 * 2
    s, t, v = normal(5, 3, complex=True), normal(5, 3, complex=True), kernel.stinespring()
    assert_close(kernel.blocks(s[None], t[None])[0, 0], phi(s.mH @ t), TOLERANCE)
    assert_close(kernel.map(s.mH @ t), phi(s.mH @ t), TOLERANCE)
    assert_close(v.mH @ torch.block_diag(*2 * [s.mH @ t]) @ v, phi(s.mH @ t), TOLERANCE)


def test_the_transpose_is_not_completely_positive():
    choi = sum(torch.kron(unit, unit.T.contiguous()) for unit in units(2))
    with pytest.raises(ValueError, match=r"choi is not positive.*eigenvalue -1"):
        kernels.CompletelyPositive.from_choi(choi, 2)


def test_a_unital_map_gives_the_identity_only_at_isometries():
    kernel = kernels.CompletelyPositive(
        torch.linalg.qr(normal(6, 2, complex=True)).Q.reshape(3, 2, 2)
    )
    x = torch.stack([torch.linalg.qr(normal(2, 2, complex=True)).Q, 2 * torch.eye(2)])
    blocks = kernel.blocks(x, x)
    assert_close(blocks[0, 0], torch.eye(2), TOLERANCE)
    assert_close(blocks[1, 1], 4 * torch.eye(2), TOLERANCE)


def test_the_resolvent_kernels_sum_their_series():
    h, x = normal(3, 3, complex=True), normal(4, 3, 3, complex=True)
    h, x = (
        0.9 * h / torch.linalg.matrix_norm(h, 2),
        x / torch.linalg.matrix_norm(x, 2)[:, None, None],
    )
    power = torch.linalg.matrix_power
    r, s = kernels.Resolvent(h).blocks(x, x), kernels.Szego(h).blocks(x, x)
    assert_close(
        r[1, 2], sum(power(h, k).mH @ x[1].mH @ x[2] @ power(h, k) for k in range(300)), TOLERANCE
    )
    assert_close(
        s[1, 2], sum(power(x[1] @ h, k).mH @ power(x[2] @ h, k) for k in range(300)), TOLERANCE
    )
    assert min(lowest(r), lowest(s)) > -TOLERANCE


def test_a_resolvent_needs_only_a_small_spectral_radius():
    h, x = exact([[0.5, 30], [0, 0.99]]).to(torch.complex128), normal(2, 2, 2, complex=True)
    r = kernels.Resolvent(h).blocks(x, x)[0, 1]
    assert (r - h.mH @ r @ h - x[0].mH @ x[1]).abs().max() < TOLERANCE * r.abs().max()
    with pytest.raises(ValueError, match="spectral radius"):
        kernels.Resolvent(2 * h)
    with pytest.raises(ValueError, match="must be below 1"):
        kernels.Szego(h).blocks(x, x)


def test_the_printed_resolvent_is_not_a_kernel():
    def printed(x, h):
        return torch.eye(len(h)) - (x @ h).mH[:, None] @ (x @ h)

    assert lowest(printed(exact([[[0]], [[1]]]), exact([[0.5]]))) == pytest.approx(
        -0.1328, abs=1e-4
    )
    x, h = exact([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, 1], [-1, 0]]]), torch.eye(2).double() / 2
    assert lowest(printed(x, h).inverse()) == pytest.approx(-0.0440, abs=1e-4)
    assert lowest(kernels.Szego(h).blocks(x, x)) > 0
    assert_close(kernels.Szego(0.5).blocks([0.6], [0.8]).item(), 1 / (1 - 0.12), 1e-7)


def test_matrices_serve_as_inputs_for_regression():
    kernel = kernels.Szego(0.3 * torch.eye(2)) + kernels.CompletelyPositive(normal(2, 2, 2))
    x, new, y = normal(6, 2, 2, complex=True) / 2, normal(2, 2, 2) / 2, normal(6, 2, complex=True)
    model = opgp.fit(x, y, kernel=kernel, noise=0.1, excess_noise=False)
    dense = Dense(lambda a, b: kernel.gram(a, b).to_dense(), x, y, noise=0.1)
    assert_close(model.predict(new).mean, dense.predict(new)[0], 1e-7)
    assert_close(
        model.predict(new).variance.flatten(),
        dense.predict(new)[1].view(4, 4).diagonal().real,
        1e-7,
    )


@pytest.mark.parametrize("shape", [(3, 3), (2,), (4, 2, 3), ()])
def test_a_map_refuses_matrices_of_another_size(shape):
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 2, 2\)"):
        kernels.CompletelyPositive(torch.eye(2)[None]).map(torch.ones(shape))
