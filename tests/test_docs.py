"""The Python blocks of each page run, in order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import opgp

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
}


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in BLOCKS[page]:
        exec(block, namespace)
    assert any("opgp" in repr(value) for value in namespace.values())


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
