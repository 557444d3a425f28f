"""A damaged file gives a ValueError or the same model, in bounded memory."""

import io
import random
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import opgp
from tests.averaged import averaged
from tests.catalogue import normal, points
from tests.saved import by_hand, results, separable


def damaged(whole, rng):
    content, at = bytearray(whole), rng.randrange(len(whole))
    if rng.random() < 0.7:  # Most of the structure lies just behind the signatures.
        marks = [found.start() for found in re.finditer(b"PK|NUMPY", whole)]
        at = min(rng.choice(marks) + rng.randrange(46), len(whole) - 1)
    match rng.randrange(6):
        case 0:
            del content[at : at + rng.choice([1, 50, len(whole)])]
        case 1:
            content[at:at] = rng.randbytes(rng.randrange(1, 9))
        case 2:
            content[at : at + 4] = rng.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 4])
        case _:
            content[at] ^= 1 << rng.randrange(8)
    return content


@pytest.mark.parametrize(
    ("make", "count"),
    [(lambda: by_hand(separable(2)), 120), (lambda: averaged(count=2, aside=True).model, 15)],
    ids=["single", "average"],
)
def test_random_damage_is_refused_or_harmless(make, count, tmp_path):
    path, model, rng = tmp_path / "model.opgp", make(), random.Random(0)
    model.save(path)
    whole, expected, refused = path.read_bytes(), results(opgp.load(path)), 0
    tracemalloc.start()
    try:
        for _ in range(count):
            path.write_bytes(damaged(whole, rng))
            try:
                loaded = opgp.load(path)
            except ValueError:
                refused += 1
            else:
                assert np.array_equal(results(loaded), expected)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()
    assert count / 3 < refused < count


def test_every_flipped_bit_in_the_header_of_a_long_array_is_noticed(tmp_path):
    path, data = tmp_path / "model.opgp", opgp.Observations(points(3000), normal(3000, 2))
    opgp.ExactModel(data, separable(2).double()).save(path)
    whole = path.read_bytes()
    start = whole.index(data.y.numpy().tobytes()) - 128
    for bit in range(8 * 24):
        content = bytearray(whole)
        content[start + bit // 8] ^= 1 << bit % 8
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            opgp.load(path)


@pytest.mark.parametrize("shape", [(10**11,), (10**11, 0), (100, 100, 100, 100, 100)])
def test_an_array_cannot_claim_more_than_the_file_holds(shape, tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "model.opgp", "w") as archive:
        archive.writestr("opgp.npy", header.getvalue())
    with pytest.raises(ValueError, match="damaged"):
        opgp.load(tmp_path / "model.opgp")


def test_a_compressed_archive_is_not_unpacked(tmp_path):
    np.savez_compressed(tmp_path / "model.npz", opgp=torch.zeros(10**6).numpy())
    with pytest.raises(ValueError, match="larger than the file"):
        opgp.load(tmp_path / "model.npz")
