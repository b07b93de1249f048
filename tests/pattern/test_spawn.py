import torch
import torch.multiprocessing

from sparsegnn import Pattern, ops, sparse


def multiply(rank, pattern, matrix, diagonal, out):
    x = torch.tensor([[1.0], [10.0], [100.0]])
    out.copy_(torch.cat([ops.spmm(pattern, None, x), matrix @ x, diagonal @ x])[:, 0])


def test_patterns_and_matrices_reach_a_spawned_process():
    pattern = Pattern(torch.tensor([1, 2, 0]), torch.tensor([0, 0, 1]), (3, 2)).T
    matrix = sparse.SparseMatrix(pattern, torch.tensor([1.0, 2.0, 3.0]))
    out = torch.zeros(7).share_memory_()
    torch.multiprocessing.spawn(multiply, (pattern, matrix, sparse.identity((3, 3)), out))
    assert out.tolist() == [110, 1, 210, 3, 1, 10, 100]
