"""Only `compat` uses torch's private API, and the answers stay right without any piece of it."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsegnn

PACKAGE = Path(sparsegnn.__file__).parent
OWNERS = (torch, torch.Tensor, torch.nn.Module(), torch.nn.modules.module, torch.autograd.forward_ad)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TORCH_NAMES = {name for owner in OWNERS for name in dir(owner) if is_private(name)}


def private_uses(source):
    """Private paths below `torch`, and attributes that are private to a tensor or a module."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    own = {
        path for path in own if path.startswith("self.")
    }  # a class's own attribute may have a name of torch's
    for node in nodes:
        paths = []
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in TORCH_NAMES and paths[0] not in own:
                yield node.attr
        for path in paths:
            root, *rest = path.split(".")
            if root == "torch" and any(map(is_private, rest)):
                yield path


def test_no_other_package_uses_it():
    sources = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "compat"]
    assert len(sources) > 100
    assert [(path.name, use) for path in sources for use in private_uses(path.read_text())] == []


def test_compat_takes_private_functions_from_one_table():
    sources = [path for path in (PACKAGE / "compat").glob("*.py") if path.stem not in ("private", "dynamo")]
    uses = {use for path in sources for use in private_uses(path.read_text()) if use.startswith("torch.")}
    assert uses == {"torch._C", "torch._C.__file__"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks for each name")
@pytest.mark.parametrize("library", ["torch", "numba", "pyg"])
def test_a_process_without_each_private_name(library):
    script = Path(__file__).with_name("without_private_names.py")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP does not survive a fork
    done = subprocess.run([sys.executable, script, library], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.f()",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "x._version",
        "m._forward_hooks",
    ],
)
def test_a_use_is_found(source):
    assert list(private_uses(source))
