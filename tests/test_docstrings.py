"""Everything public has a docstring, and the examples in them run."""

import doctest
import inspect
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import pytest

import sparsegnn

PACKAGE = Path(sparsegnn.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.parent.name != "cuda" or find_spec("triton")
}
MAIN_NAMES = """Pattern accelerate report fit load ops.spmm ops.sddmm ops.edge_softmax ops.dot_attention
ops.gat_attention ops.gatv2_attention sparse.SparseMatrix sparse.spmatrix nn.GCNConv nn.TrainableAdjacency
nn.TrainableSparseMatrix nn.SparseLinear data.NeighborLoader data.LinkNeighborLoader data.DataLoader compare"""


def undocumented(module):
    """An overriding method may leave its docstring to the base class, whose `help` then shows."""
    for name, item in vars(module).items():
        if name.startswith("_") or not (inspect.isclass(item) or inspect.isfunction(item)):
            continue
        if item.__module__ != module.__name__:
            continue
        # Named tuples and dataclasses make up a docstring from their signature.
        if not item.__doc__ or (inspect.isclass(item) and item.__doc__.startswith(f"{name}(")):
            yield name
        for member_name, member in vars(item).items() if inspect.isclass(item) else ():
            is_code = inspect.isfunction(member) or isinstance(
                member, (property, cached_property, staticmethod, classmethod)
            )
            if is_code and not member_name.startswith("_") and not inspect.getdoc(getattr(item, member_name)):
                yield f"{name}.{member_name}"


def test_nothing_public_lacks_a_docstring():
    assert len(SOURCES) > 100
    assert [f"{module}.{name}" for module in SOURCES for name in undocumented(import_module(module))] == []


def test_the_main_names_have_an_example():
    assert [name for name in MAIN_NAMES.split() if ">>>" not in attrgetter(name)(sparsegnn).__doc__] == []


@pytest.mark.parametrize("module", [name for name, path in SOURCES.items() if ">>> " in path.read_text()])
def test_docstring_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(import_module(module), verbose=False)
    assert attempted and not failed
