"""Every example and every Python snippet in the docs runs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import layer_table
import pytest

from benchmarks import manual

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch):
    if "import onnxruntime" in page.read_text():
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPET.findall(page.read_text())))
    assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_examples(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", [str(example), *(["--epochs", "5"] if "--epochs" in example.read_text() else [])]
    )
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_figures_are_those_of_the_result_file(page):
    assert page.read_text() == manual.filled(page), "run python -m benchmarks.manual"


@pytest.mark.usefixtures("float64")
def test_the_table_of_layers_is_current():
    assert layer_table.PAGE.read_text() == layer_table.page(), "run python tests/layer_table.py"


def test_importing_is_light():
    script = """
import sys, sparsegnn
assert "torch" not in sys.modules
sparsegnn.ops, sparsegnn.sparse
assert not {"torch_geometric", "pandas", "dgl"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
