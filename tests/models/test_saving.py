import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import opgp
from opgp import kernels, quantum
from opgp.saving import archive
from tests.catalogue import Delayed, Features, normal, points
from tests.reference import assert_close
from tests.saved import FIXTURES, MODELS, by_hand, results, separable
from tests.searched import SEARCHED


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.opgp"


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_survives(name, path):
    model = MODELS[name]()
    expected = results(model)
    model.save(path)
    loaded = opgp.load(path)
    assert str(loaded) == str(model)
    blank = copy.deepcopy(model)
    for raw in blank.parameters():
        raw.data += 0.01
    blank.load_state_dict(model.state_dict())
    for other in loaded, blank, pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded).to("cpu"):
        assert_close(results(other), expected, 1e-12)
    trained = [[raw.requires_grad for raw in m.parameters()] for m in (loaded, model)]
    assert trained[0] == trained[1]


@pytest.mark.parametrize(
    "file", sorted(FIXTURES.glob("version-*/*.opgp")), ids=lambda f: f"{f.parent.name}/{f.stem}"
)
def test_files_of_every_released_format_open(file):
    with np.load(file.parent / "results.npz") as expected:
        assert_close(results(opgp.load(file)), expected[file.stem], 1e-6)


def test_a_loaded_model_keeps_its_columns_and_can_go_on():
    (file,) = FIXTURES.glob("version-1/*table.opgp")
    model = opgp.load(file)
    new = pd.DataFrame({"site": ["süd"], "day": [pd.Timestamp("2024-01-03T12:00Z")]})
    assert model.predict(new[["day"]]).names == ("north", "süd")
    assert model.update(new, [9.0], noise=0).predict(new).mean > model.predict(new).mean
    model.train().log_prob().backward()
    assert all(raw.grad is not None for raw in model.parameters())


def test_the_users_own_parts_are_passed_back_in(path):
    def build():
        return Delayed(2) + kernels.Factored(Features(2, False)) + separable(2).warp(lambda x: x**2)

    x, fresh = points(12), build()
    model = opgp.fit(x, normal(12, 2), kernel=build(), mean=torch.cos)
    model.save(path)
    before = copy.deepcopy(fresh.state_dict())
    assert_close(results(opgp.load(path, kernel=fresh, mean=torch.cos)), results(model), 1e-12)
    assert all(torch.equal(before[key], value) for key, value in fresh.state_dict().items())
    with pytest.raises(ValueError, match="your own Delayed"):
        opgp.load(path)
    with pytest.raises(ValueError, match="not built like"):
        opgp.load(path, kernel=Delayed(3), parts=[fresh], mean=torch.cos)
    with pytest.raises(ValueError, match="kernel does not give the values"):
        opgp.load(path, kernel=separable(2).warp(lambda x: x), parts=[fresh], mean=torch.cos)


def test_a_simulator_is_passed_back_in(path):
    data = quantum.Measurements.from_expectations(range(5), "Z", [0.9] * 5, errors=0.1)
    model = quantum.fit_states(data, mean=lambda t: [1, 0])
    model.save(path)
    assert_close(results(opgp.load(path, mean=lambda t: [1, 0])), results(model))
    with pytest.raises(ValueError, match="mean does not give"):
        opgp.load(path, mean=lambda t: [0, 1])


def test_damaged_foreign_and_newer_files(path, monkeypatch):
    model = by_hand(separable(2))
    model.save(path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(model.data.x.numpy().tobytes())] ^= 1
    for content in b"", whole[:100], whole[:-30], flipped, b"x,y\n1,2\n", pickle.dumps(model):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a model saved by opgp, or it is truncated"):
            opgp.load(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(ValueError, match="not a model saved by opgp"):
        opgp.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 99)
        model.save(path)
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        opgp.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    by_hand(separable(2)).save(path)
    before = path.read_bytes()

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        by_hand(separable(3)).save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_wrong_function_is_noticed_on_a_small_output(path):
    def mean(slope):
        return lambda x: torch.stack([1e5 + 0 * x[:, 0], slope * x[:, 0]], 1)

    by_hand(separable(2), mean=mean(2)).save(path)
    with pytest.raises(ValueError, match="mean does not give"):
        opgp.load(path, mean=mean(-3))


@pytest.mark.parametrize("name", SEARCHED)
def test_whatever_the_default_fit_finds_is_saved_whole(name, path):
    (x, y), words = SEARCHED[name]
    model, at = opgp.fit(x, y), [0.4, 4.0, 7.0]
    assert all(word in str(model) for word in words)

    def laws(model):
        more = model.update(x[:1] + 0.01, y[:1]).predict(at, noisy=True)
        return {"more": more, "loo": model.loo(), "fill": model.fill(), **model.components(at)}

    model.save(path)
    expected, loaded = laws(model), opgp.load(path)
    assert str(loaded) == str(model) and torch.equal(loaded.outliers, model.outliers)
    for part, law in laws(pickle.loads(pickle.dumps(loaded))).items():
        assert_close(law.mean, expected[part].mean)
        assert_close(law.variance, expected.pop(part).variance)
    assert not expected
    assert_close(loaded.float().predict(at).mean, model.predict(at).mean, 2e-2)
