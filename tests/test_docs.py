"""The Python examples of the README, the manual and the docstrings run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]
PUBLIC = ["odeflow", *(f"odeflow.{name}" for name in ("nn", "plots", "torchdiffeq", "torchsde"))]
PUBLIC += [f"odeflow.workflows.{name}" for name in ("series", "equations", "density")]
MODULES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("src/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), {"__name__": "example"}
    )


@pytest.mark.parametrize("package", PUBLIC)
def test_the_api_page_lists_exactly_the_public_names(package):
    module, page = importlib.import_module(package), (ROOT / "docs/api.md").read_text("utf-8")
    listed = re.findall(rf"^::: {package}\.(\w+)(?:\.\1)?$", page, re.MULTILINE)
    assert set(listed) == {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}


@pytest.mark.parametrize("module", MODULES)
def test_docstrings_run(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed
