"""The API reference says what each call takes and returns, and its examples run.

Both tests have a case for each module, so `-k opgp.stats` selects those of one package.
"""

import doctest
import inspect
import pkgutil
import re
from collections import defaultdict
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from matplotlib import pyplot

import opgp

PACKAGE = Path(opgp.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] == "opgp"


def is_shown(name, options):
    if "members" in options:
        return name in options["members"]
    return not any(re.search(rule[1:], name) for rule in options.get("filters", ["!^_[^_]"]))


def function_of(member):
    if isinstance(member, property):
        return member.fget
    return (
        member.func if isinstance(member, cached_property) else getattr(member, "__func__", member)
    )


def members_of(cls, options):
    """The methods and properties that the page shows, or would show if they had docstrings."""
    inherited = options.get("inherited_members", [])
    for name in dict.fromkeys([*vars(cls), *(dir(cls) if inherited is True else inherited)]):
        member = inspect.getattr_static(cls, name)
        function = function_of(member)
        if not (inspect.isfunction(function) and is_ours(function) and is_shown(name, options)):
            continue
        # An override without a docstring keeps the contract of its base class.
        is_override = name in vars(cls) and any(hasattr(base, name) for base in cls.__bases__)
        is_special = name.startswith("__") and name != "__call__"
        is_generated = function.__code__.co_filename != inspect.getfile(inspect.getmodule(function))
        if name in ("__init__", "__new__") or (is_special and is_generated):
            continue
        if function.__doc__ or not (is_override or is_special):
            yield member


def shown(value, options):
    """`value`, and everything under it on the page."""
    if inspect.ismodule(value):
        own = [n for n, v in vars(value).items() if getattr(v, "__module__", "") == value.__name__]
        for name in getattr(value, "__all__", own):
            if is_shown(name, options) and not inspect.ismodule(member := getattr(value, name)):
                yield from shown(member, {k: v for k, v in options.items() if k != "members"})
    elif inspect.isclass(value):
        yield from (value, *members_of(value, options))
    elif callable(value) and is_ours(value):
        yield value


def reference():
    """What the page shows, by the module that defines it."""
    found = defaultdict(list)
    for name, settings in re.findall(r"^::: (\S+)\n((?: .*\n)*)", PAGE, re.MULTILINE):
        options = yaml.safe_load(settings)["options"] if settings else {}
        for value in shown(pkgutil.resolve_name(name), options):
            if value not in (values := found[function_of(value).__module__]):
                values.append(value)
    return dict(found)


def entries(docstring, *sections):
    """The names that have an entry in those sections."""
    bodies = re.findall(rf"^(?:{'|'.join(sections)}):\n((?:    .*\n|\n)*)", docstring + "\n", re.M)
    return set(re.findall(r"^    \*{0,2}(\w+): +\S", "".join(bodies), re.MULTILINE))


def arguments(value):
    """The names of a function's arguments, or of a constructor's if it is one of ours."""
    if inspect.isclass(value):
        if hasattr(value, "_fields"):
            return list(value._fields)
        return arguments(value.__init__) if is_ours(value.__init__) else []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


def faults(member):
    value = function_of(member)
    docstring = inspect.cleandoc(value.__doc__ or "")
    if not docstring:
        yield "has no docstring"
    documented = entries(docstring, "Args")
    if inspect.isclass(value):
        documented |= entries(inspect.cleandoc(value.__init__.__doc__ or ""), "Args")
        if hasattr(value, "_fields") or hasattr(value, "__dataclass_fields__"):
            documented |= entries(docstring, "Attributes")
    elif not isinstance(member, property | cached_property):
        returns = inspect.signature(value).return_annotation not in (None, "None")
        if returns and not re.search(r"^(Returns|Yields):\n    \S", docstring, re.MULTILINE):
            yield "has no Returns:"
    yield from (f"has no entry for {name}" for name in arguments(value) if name not in documented)


REFERENCE = reference()


@pytest.mark.parametrize("module", sorted(REFERENCE))
def test_arguments_and_results_are_described(module):
    found = [f"{function_of(m).__qualname__} {f}" for m in REFERENCE[module] for f in faults(m)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_run(module, tmp_path, monkeypatch):
    """Each starts from an empty namespace, as it does for a reader who copies it."""
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(verbose=False), []
    for example in doctest.DocTestFinder().find(import_module(module), globs={}):
        runner.run(example, out=report.append)
        pyplot.close("all")
    assert runner.tries and not runner.failures, "".join(report)


def test_an_omission_is_noticed():
    def scale(x, *, factor=2.0) -> float:
        """Multiplies by `factor`.

        Args:
            x: a number.
        """

    assert list(faults(scale)) == ["has no Returns:", "has no entry for factor"]


def test_every_export_is_on_the_page():
    exports = [getattr(opgp, name) for name in opgp.__all__]
    missing = [v for v in exports if callable(v) and v not in REFERENCE.get(v.__module__, [])]
    assert not missing
    assert opgp.kernels.OperatorKernel.blocks in REFERENCE["opgp.kernels.base"]
