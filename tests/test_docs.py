"""The Python blocks of each page run, in order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import opgp

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in PAGES
}


def run(blocks):
    """Runs the blocks in one namespace, and returns the first function of opgp that they call."""
    called, namespace = [], {"__name__": "example"}

    def watch(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if module.split(".")[0] == "opgp" and frame.f_back.f_globals is namespace:
            called.append(frame.f_code.co_qualname)
            sys.settrace(previous)  # one is enough, and tracing is slow

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        for block in blocks:
            exec(block, namespace)
    finally:
        sys.settrace(previous)
    return called


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(BLOCKS[page])


def test_an_import_alone_is_no_example():
    assert not run(["import opgp\nfrom opgp import kernels, plot"])
    assert run(["import opgp", "opgp.Observations([0.0], [1.0])"])


def test_no_example_is_missed():
    """A page that is not found, or a block that is fenced in another way, would never run."""
    assert BLOCKS["README.md"] and BLOCKS["tutorial.md"]
    for page in PAGES:
        fenced = re.findall(r"```(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        examples = [block for block in fenced if re.search(r"^\s*(import|from) opgp", block, re.M)]
        assert all(block.startswith("python\n") for block in examples), page.name


def test_the_site_builds(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reference = (tmp_path / "api" / "index.html").read_text(encoding="utf-8")
    for module in opgp.kernels, opgp.solvers, opgp.quantum, opgp.dilation, opgp.stats:
        assert [n for n in module.__all__ if f'id="{module.__name__}.{n}"' not in reference] == []


def test_the_import_loads_no_extra():
    script = "import sys, opgp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    extras = {
        "botorch",
        "matplotlib",
        "pandas",
        "pennylane",
        "polars",
        "qiskit",
        "qutip",
        "sklearn",
    }
    assert "opgp" in loaded and not extras & set(loaded)
