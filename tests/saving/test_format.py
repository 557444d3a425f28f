"""What version 2 holds, what it refuses, and that version 1 still opens."""

import copy
import inspect
import json
import random
import re

import gpytorch
import numpy as np
import pytest
import torch
from torch import nn

import opgp
from opgp import kernels
from opgp.saving import archive
from opgp.saving.registry import BY_CLASS
from tests.averaged import averaged
from tests.catalogue import normal, points
from tests.reference import assert_close
from tests.saved import FIXTURES, by_hand, results, separable
from tests.unusual import UNUSUAL, moved, scalar


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.opgp"


def edited(model, path, kind, section, name, value):
    """Saves `model` with one entry changed. `value` is JSON, a tensor, or a type that is held."""
    model.save(path)
    document, arrays = archive.read(path)
    types = [node["type"] for node in document["objects"]]
    if isinstance(value, torch.Tensor):
        arrays, value = [*arrays, value.numpy()], {"tensor": len(arrays)}
    elif value in types:
        value = {"object": types.index(value)}
    node = document["objects"][types.index(kind)]
    (node if section is None else node.setdefault(section, {}))[name] = value
    archive.write(path, document, arrays)
    return path


def state(model):
    return [(name, raw.requires_grad, raw.dtype) for name, raw in model.named_parameters()]


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models_survive_and_their_old_files_open(name, path):
    torch.manual_seed(0)
    model, parts = UNUSUAL[name]()
    expected = results(moved(model))
    model.save(path)
    loaded = opgp.load(path, parts=parts)
    assert_close(results(loaded), expected, 1e-12)
    old = opgp.load(FIXTURES / "unusual-1" / f"{name}.opgp", parts=parts)
    with np.load(FIXTURES / "unusual-1" / "results.npz") as recorded:
        assert_close(results(old), recorded[name], 1e-6)
    assert state(loaded) == state(old) == state(model)
    assert loaded.solver == old.solver == model.solver


def test_shared_parts_and_the_users_additions_are_kept(path):
    opgp.load(FIXTURES / "unusual-1" / "sharing.opgp").save(path)
    first, second, third = opgp.load(path).kernel.children()
    (base, frozen), (other, same) = first.base_kernel.kernels, second.base_kernel.kernels
    assert base is same and base.raw_lengthscale is other.raw_lengthscale
    assert first.coupling is third.kernel.coupling
    assert (frozen.note, frozen.marks.tolist(), len(frozen.extra)) == (("trend", 3), [0, 1, 2], 1)


@pytest.mark.parametrize("options", [{"num_dims": 2}, {"grid_bounds": [(-1, 1)] * 2}])
def test_kernels_on_a_grid_are_saved_after_use(options, path):
    model = scalar(
        gpytorch.kernels.GridInterpolationKernel(gpytorch.kernels.RBFKernel(), 8, **options)
    )
    expected = results(model.eval())
    model.save(path)
    assert_close(results(opgp.load(path)), expected, 1e-9)


def test_levels_are_kept_and_version_1_converted_noise_at_y(path):
    model = opgp.load(FIXTURES / "unusual-1" / "known_noise_of_logarithms.opgp")
    assert torch.equal(model.levels, model.data.y)
    levels = 2 * model.levels
    opgp.ExactModel(model.data, model.kernel, transform="log", levels=levels).save(path)
    assert torch.equal(opgp.load(path).levels, levels)


def test_fit_still_knows_what_it_may_start(path):
    coupling = opgp.Covariance(2)
    coupling.matrix = torch.eye(2).flip(0, 1)
    coupling.raw_factor.data.copy_(opgp.Covariance(2).raw_factor)
    by_hand(kernels.Separable(gpytorch.kernels.RBFKernel(), coupling) + kernels.CurlFree()).save(
        path
    )
    loaded = opgp.load(path)
    first, field = loaded.kernel.children()
    assert not first.coupling.is_untouched
    field.start(loaded.data.x, torch.eye(2).double())
    assert field.potential.base_kernel.raw_lengthscale.any()


def test_every_public_kernel_and_part_is_declared():
    bases = {"OperatorKernel", "Profile", "Distance"}
    for module in kernels, kernels.distances, kernels.profiles:
        for name, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, nn.Module) and kind.__module__.startswith("opgp"):
                assert kind in BY_CLASS or name in bases


def test_no_two_types_share_a_name():
    assert len({declared.name for declared in BY_CLASS.values()}) == len(BY_CLASS)


def test_a_file_names_no_private_attribute():
    files = list(FIXTURES.glob("version-2/*.opgp"))
    assert len(files) > 50
    for file in files:
        assert not re.findall(r'["\.]_\w+', json.dumps(archive.read(file)[0]))


def test_saving_and_loading_draw_no_random_numbers(path):
    model, _ = UNUSUAL["stock_outputs"]()
    before = torch.get_rng_state()
    model.save(path)
    opgp.load(path)
    assert torch.equal(torch.get_rng_state(), before)


def sample():
    base = gpytorch.kernels.MaternKernel(lengthscale_constraint=gpytorch.constraints.Interval(0, 3))
    return by_hand(2.0 * kernels.Separable(base, opgp.Covariance(2)))


def prior_called(name):
    return [{"name": name, "prior": {"object": 0}, "read": "lengthscale", "set": "lengthscale"}]


@pytest.mark.parametrize(
    ("kind", "section", "name", "value", "message"),
    [
        ("opgp.Covariance", None, "type", "subprocess.Popen", "KeyError"),
        ("opgp.Covariance", "args", "unknown", 1, "KeyError"),
        ("gpytorch.Interval", "args", "transform", {"function": "eval"}, "KeyError"),
        ("opgp.Separable", "values", "forward", {"function": "exp"}, "value of forward"),
        ("opgp.Separable", "values", "terms", "opgp.Covariance", "value of terms"),
        ("opgp.Separable", "values", "_forward_hooks", torch.ones(1), "value of _forward"),
        ("opgp.ExactModel", "values", "predict", "opgp.Covariance", "KeyError"),
        ("gpytorch.MaternKernel", None, "priors", prior_called("forward"), "cannot be called"),
        ("gpytorch.MaternKernel", "args", "nu", 7, "nu expected"),
        ("gpytorch.MaternKernel", "values", "nu", torch.tensor(7), "value of nu"),
        ("gpytorch.Interval", "values", "lower_bound", torch.tensor(9.0), "value of lower_bound"),
        ("opgp.Covariance", "args", "rank", 3, "rank <= d"),
        ("opgp.Covariance", "values", "raw_factor", torch.ones(3, 3, 1), "value of raw_factor"),
        ("opgp.Separable", "values", "base_kernel", "opgp.Covariance", "only the constructor"),
        ("opgp.Scaled", "args", "factor", -1.0, "factor"),
        ("opgp.Scaled", "values", "factor", torch.tensor(-2.0), "value of factor"),
        ("opgp.Observations", "args", "noise", -torch.ones(1, 2), "not negative"),
        ("opgp.Covariance", "args", "d", 10**9, "larger than the file"),
        ("opgp.Covariance", "args", "d", 10_000, "raise max_bytes"),
    ],
)
def test_a_file_cannot_get_around_a_constructor(kind, section, name, value, message, path):
    with pytest.raises(ValueError, match=message):
        opgp.load(edited(sample(), path, kind, section, name, value))


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("opgp.Average", "weights", {"list": [1.0, -1.0]}, "positive weight"),
        ("opgp.Average", "densities", {"list": [1.0]}, "a density for each"),
        ("opgp.Parts", "mean", "opgp.Covariance", "a kernel and a mean"),
        ("opgp.Aside", "originals", torch.arange(1, 13), "an earlier row"),
        ("opgp.Aside", "outliers", torch.ones(12, 3).bool(), "more is set aside"),
        ("opgp.ExactModel", "average", "opgp.Aside", "another type"),
        ("opgp.VaryingNoise", "knots", torch.zeros(1, 3), "rising"),
    ],
)
def test_an_average_and_what_is_set_aside_are_checked(kind, name, value, message, path):
    with pytest.raises(ValueError, match=message):
        opgp.load(edited(averaged(count=2, aside=True).model, path, kind, "args", name, value))


def test_a_note_cannot_hide_a_method_or_an_attribute(path):
    for name in "forward", "d", "_assigned":
        loaded = opgp.load(edited(sample(), path, "opgp.Covariance", "notes", name, 7))
        assert getattr(loaded.kernel.kernel.coupling, name) != 7


def test_sizes_that_no_constructor_allocates_are_bounded_too(path):
    model = by_hand(kernels.Separable(gpytorch.kernels.RBFKernel(), kernels.Isotropic(2)))
    with pytest.raises(ValueError, match="raise max_bytes"):
        opgp.load(edited(model, path, "opgp.Isotropic", "args", "d", 10_000))
    data = opgp.Observations(points(3), normal(3, 300))
    opgp.ExactModel(data, separable(300).double()).save(path)
    with pytest.raises(ValueError, match="raise max_bytes"):
        opgp.load(path, max_bytes=1e5)
    assert opgp.load(path).data.d == 300


def test_sharing_cannot_describe_an_endless_kernel(path):
    twice = [{"kernels": {"list": [{"object": i}] * 2}} for i in range(60)]
    sums = [{"type": "gpytorch.AdditiveKernel", "args": args} for args in twice]
    archive.write(path, {"objects": [{"type": "gpytorch.RBFKernel"}, *sums]}, [])
    with pytest.raises(ValueError, match="shared too many times"):
        opgp.load(path)


def test_version_1_is_held_to_the_same_checks(path, monkeypatch):
    monkeypatch.setattr(archive, "VERSION", 1)
    document, arrays = archive.read(FIXTURES / "version-1" / "48-priors.opgp")
    text = json.dumps(document)
    archive.write(path, json.loads(text.replace('["nu", 2.5]', '["nu", 7]')), arrays)
    with pytest.raises(ValueError, match="nu expected"):
        opgp.load(path)
    hidden = text.replace('["nu", 2.5]', '["nu", 2.5], ["forward", {"function": "exp"}]')
    archive.write(path, json.loads(hidden), arrays)
    assert all("forward" not in vars(module) for module in opgp.load(path).modules())


def test_a_model_that_would_not_load_is_not_written(path):
    model = scalar(gpytorch.kernels.MaternKernel())
    model.kernel.raw_lengthscale_constraint.upper_bound.fill_(-1)
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save(path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("version", "name"), [(1, "noise-sources"), (2, "noise-sources"), (2, "average")]
)
def test_a_document_changed_at_random_is_refused_or_gives_a_model(version, name, path, monkeypatch):
    (file,) = FIXTURES.glob(f"version-{version}/??-{name}.opgp")
    whole, arrays = archive.read(file)
    monkeypatch.setattr(archive, "VERSION", version)
    rng, refused = random.Random(0), 0

    def places(node):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            yield from places(item) if isinstance(item, dict | list) else ()

    for _ in range(100):
        found = list(places(document := copy.deepcopy(whole)))
        (node, key), (source, other) = rng.sample(found, 2)
        node[key] = rng.choice([copy.deepcopy(source[other]), None, -1, 10**12, "forward", []])
        archive.write(path, document, arrays)
        try:
            assert isinstance(opgp.load(path), opgp.ExactModel)
        except ValueError:
            refused += 1
    assert refused > 30
