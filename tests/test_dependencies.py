"""What pyproject.toml lets a user install."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
LISTS = {"required": PROJECT["dependencies"], **PROJECT["optional-dependencies"]}
FOR_USERS = [
    Requirement(line)
    for name, lines in LISTS.items()
    if name not in ("dev", "benchmarks")
    for line in lines
]


@pytest.mark.parametrize("requirement", FOR_USERS, ids=str)
def test_each_has_a_lower_bound_that_the_tested_version_meets(requirement):
    assert ">=" in {part.operator for part in requirement.specifier}
    assert version(requirement.name) in requirement.specifier


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("gpytorch", "1.15.1"),  # a stock ExactGP raises on an operator-valued kernel
        ("botorch", "0.16.1"),  # its posterior transforms do not take the points
        ("pennylane", "0.36.0"),  # its products of operators are not read
    ],
)
def test_versions_that_do_not_work_are_excluded(name, broken):
    assert {broken in found.specifier for found in FOR_USERS if found.name == name} == {False}


def test_everything_that_is_imported_is_declared():
    modules = set()
    for path in (ROOT / "opgp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.split(".")[0])
    declared = {canonicalize_name(requirement.name) for requirement in FOR_USERS}
    owners = packages_distributions()
    foreign = modules - sys.stdlib_module_names - {"opgp", "triton"}  # torch brings Triton
    missing = {m for m in foreign if not declared & set(map(canonicalize_name, owners.get(m, [])))}
    assert "torch" in foreign and not missing
