"""Dynamo is neither loaded nor changed by an import, and follows `A @ x` whichever comes first."""

import subprocess
import sys

import pytest

START = """
import sys, torch
indices, val, x = torch.tensor([[0, 1], [1, 0]]), torch.tensor([2.0, 3.0], requires_grad=True), torch.eye(2)
def compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")
"""
SCRIPTS = {
    "eager calls, then Dynamo": """
finders = list(sys.meta_path)
import sparsegnn.ops, sparsegnn.sparse as sp
assert "torch._dynamo" not in sys.modules and sys.meta_path == finders
A = sp.spmatrix(indices, val, (2, 2))
B = sp.from_torch_sparse(sp.to_torch_sparse_csr(A))
(((A + B.T) / (A @ sp.identity((2, 2)))).index_select(0, [1]) @ x).sum().backward()
assert "torch._dynamo" not in sys.modules
assert compiled(lambda A, x: A @ x)(A, x).tolist() == [[0, 2], [3, 0]]
assert not [finder for finder in sys.meta_path if "sparsegnn" in type(finder).__module__]
""",
    "the first matrix is made in a compiled function": """
from torch._dynamo.variables import BuiltinVariable
before = dict(vars(BuiltinVariable))
import sparsegnn.sparse as sp
assert dict(vars(BuiltinVariable)) == before
assert compiled(lambda val, x: sp.spmatrix(indices, val, (2, 2)) @ x)(val, x).tolist() == [[0, 2], [3, 0]]
""",
    "Dynamo has met the operator on another class": """
class Other:
    def __matmul__(self, x):
        return x
assert torch.compile(lambda a, x: a @ x, backend="eager")(Other(), x) is x
import sparsegnn.sparse as sp
assert compiled(lambda A, x: A @ x)(sp.spmatrix(indices, val, (2, 2)), x).tolist() == [[0, 2], [3, 0]]
""",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_in_a_new_process(script):
    done = subprocess.run([sys.executable, "-c", START + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
