"""The manual's examples and the notebooks run, and print what the manual shows."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import mleap_jax as ml

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python\n" in page.read_text()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *(pytest.param(p, marks=pytest.mark.slow) for p in PAGES)],
    ids=lambda p: p.name,
)
def test_examples(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S)
    assert blocks
    namespace = {}
    for code, shown in blocks:
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


def test_the_reference_covers_the_public_names():
    text = (ROOT / "docs" / "api.md").read_text()
    names = [*ml.__all__, *ml.priors.__all__, *ml.closed_form.__all__, *ml.plot.__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", text)] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_small_size():
    command = [sys.executable, ROOT / "bench" / "gpu.py", "--share", "0.002"]
    assert "GB/s" in subprocess.check_output(command, text=True)
