"""What only a real GPU can show: streams, graphs, synchronisation, repeatability and size."""

import subprocess
import sys
from itertools import product

import pytest
import torch
from oracles import OPERATORS, random_pattern

import sparsegnn
from sparsegnn import Pattern, ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

each_operator = pytest.mark.parametrize("name", OPERATORS)


def problem(nodes=3000, nnz=200_000, device="cuda", dtype=torch.float32):
    x, w = (torch.randn(shape, device=device, dtype=dtype) for shape in ((nodes, 8, 8), (nnz, 8)))
    return random_pattern(nodes, nodes, nnz, device), x, w


def fresh(pattern):
    """The same entries with nothing derived from them yet."""
    return Pattern(pattern.row, pattern.col, pattern.shape)


def step(name, pattern, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = OPERATORS[name](pattern, *leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach().cos())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@each_operator
def test_a_skewed_graph_matches_the_reference(name):
    pattern, x, w = problem(50_000, 2_000_000, dtype=torch.float64)
    ours = step(name, pattern, x, w)
    with sparsegnn.use_backend("reference"):
        torch.testing.assert_close(ours, step(name, pattern, x, w), rtol=1e-9, atol=1e-8)


@each_operator
def test_runs_give_the_same_bits(name):
    pattern, x, w = problem()
    first = step(name, pattern, x, w)
    for _ in range(5):
        assert_same(step(name, fresh(pattern), x, w), first)


def test_a_launch_is_replayed_only_for_its_own_kind_of_call():
    pattern, _, w = problem(50, 900)
    for dtype, offset, values in 2 * list(product([torch.float32, torch.float64], [0, 1], [w[:, 0], None])):
        x = torch.randn(50 * 8 + 1, dtype=dtype, device="cuda")[offset:][: 50 * 8].view(50, 8)
        values = None if values is None else values.to(dtype)
        ours = ops.spmm(pattern, values, x)
        with sparsegnn.use_backend("reference"):
            torch.testing.assert_close(ours, ops.spmm(pattern, values, x), rtol=1e-4, atol=1e-4)


def test_a_profiler_of_triton_s_sees_every_launch():
    hooks, seen = pytest.importorskip("triton").knobs.runtime.launch_enter_hook, []
    pattern, x, w = problem(50, 900)
    ops.spmm(pattern, w, x)
    hooks.add(seen.append)
    try:
        ops.spmm(pattern, w, x)
    finally:
        hooks.remove(seen.append)
    assert [launch.get()["name"] for launch in seen] == ["_reduce_rows", "_merge"]


@each_operator
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_synchronises_even_on_first_use(name):
    pattern, x, w = problem()
    expected, pattern = step(name, pattern, x, w), fresh(pattern)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(name, pattern, x, w)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected)


@each_operator
@pytest.mark.parametrize("used", [True, False], ids=["used", "first_use"])
def test_a_step_replays_from_a_cuda_graph(name, used):
    pattern, x, w = problem()
    before = step(name, pattern, x, w)
    captured, graph = pattern if used else fresh(pattern), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(name, captured, x, w)
    assert_same(
        step(name, captured, x, w), before
    )  # capture computed nothing, so it must have cached nothing
    x.normal_()
    graph.replay()
    assert_same(results, step(name, pattern, x, w))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_refuses_an_edge_index():
    edge_index = torch.randint(9, (2, 30), device="cuda")
    Pattern.from_edge_index(edge_index, 9)
    with (
        pytest.raises(RuntimeError, match="build a Pattern before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        Pattern.from_edge_index(edge_index, 9)


def test_an_untracked_write_between_two_layers_fails_on_the_device():
    script = """
import torch, sparsegnn, torch_geometric.nn as pyg
model, graph = sparsegnn.accelerate(pyg.GCN(4, 4, 2)).cuda(), torch.randint(1, 9, (2, 30), device="cuda")
model.convs[0].register_forward_hook(lambda *_: (graph.data.zero_(), None)[1])
print(model(torch.ones(9, 4, device="cuda"), graph).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "device-side assert" in done.stderr and not done.stdout.startswith("[["), done


def test_each_replay_draws_new_dropout():
    pattern, x, _ = problem()
    graph = torch.cuda.CUDAGraph()
    ops.dot_attention(pattern, x, x, x, dropout=0.5)
    with torch.cuda.graph(graph):
        out = ops.dot_attention(pattern, x, x, x, dropout=0.5)

    def replay():
        graph.replay()
        return out.clone()

    torch.manual_seed(1)
    first, second = replay(), replay()
    torch.manual_seed(1)
    assert torch.equal(replay(), first) and not torch.equal(second, first)


@pytest.mark.parametrize("name", ["mean", "gat"])
def test_a_pattern_may_be_dropped_while_another_stream_reads_it(name):
    pattern, x, w = problem()
    expected, side = step(name, pattern, x, w), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        actual = step(name, pattern, x, w)
    del pattern
    # These would get the pattern's memory at once, long before the other stream reads it.
    fillers = [torch.zeros(200_000, dtype=torch.int32, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert_same(actual, expected)
    assert not any(filler.any() for filler in fillers)


@pytest.mark.parametrize("name", ["mean", "gat"])
def test_two_streams_share_a_new_pattern(name):
    pattern, x, w = problem()
    expected, pattern = step(name, pattern, 2 * x, w), fresh(pattern)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(
            500_000_000
        )  # this stream sorts the pattern, long after the other could have started
        slow = step(name, pattern, 2 * x, w)
    with torch.cuda.stream(torch.cuda.Stream()):
        quick = step(name, pattern, 2 * x, w)
    torch.cuda.synchronize()
    assert_same(slow, expected)
    assert_same(quick, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one():
    pattern, x, w = problem()
    assert_same(step("gat", pattern.to(1), x.to(1), w.to(1)), step("gat", pattern, x, w))


@pytest.mark.parametrize("kind", ["dot", "gat", "gatv2"])
def test_attention_needs_less_memory_than_one_number_for_each_entry_and_head(kind):
    pattern, x, _ = problem(2000, 8_000_000)
    x.requires_grad_()
    operands = {"dot": (x, x, x), "gat": (x[..., 0], x[..., 1], x), "gatv2": (x, x, x[0])}[kind]
    for _ in range(2):  # the first round sorts the pattern
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        getattr(ops, f"{kind}_attention")(pattern, *operands, dropout=0.5).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < pattern.nnz * 8


def test_feature_offsets_past_two_to_the_31():
    require_memory(40)
    small, x, w = problem(40, 3000, dtype=torch.float16)
    nodes = 2**31 // 64 + 1000
    large = Pattern(small.row + nodes - 40, small.col + nodes - 40, (nodes, nodes))
    padded = x.new_zeros(nodes, 8, 8)
    padded[-40:] = x
    calls = [
        lambda p, x: ops.spmm(p, w.detach().requires_grad_(), x),
        lambda p, x: ops.sddmm(p, x, x),
        lambda p, x: ops.gatv2_scores(p, x, x, w[:8]),
        lambda p, x: ops.gatv2_attention(p, x, x, w[:8]),
    ]
    for call in calls:
        results = []
        for pattern, leaf in (small, x.requires_grad_()), (large, padded.requires_grad_()):
            out = call(pattern, leaf)
            results.append(
                [out[-40:].clone().detach(), torch.autograd.grad(out, leaf, out.detach())[0][-40:].clone()]
            )
            del out
        assert_same(*results)


def test_entry_offsets_past_two_to_the_31():
    require_memory(30)
    nodes, heads = 1024, 128
    nnz = 2**31 // heads + nodes
    index = torch.arange(nnz, device="cuda")
    pattern = Pattern(index // nodes % nodes, index % nodes, (nodes, nodes))
    a, b = torch.randn(2, nodes, heads, 1, device="cuda")
    scores = ops.sddmm(pattern, a, b)
    torch.testing.assert_close(scores[-nodes:], (a[0] * b)[..., 0])  # the last entries are in row 0
    scores[:-nodes] = -torch.inf
    weights = ops.edge_softmax(pattern, scores)
    torch.testing.assert_close(weights[-nodes:], scores[-nodes:].softmax(0))
    expected = (weights[-nodes:, :, None] * b).sum(0)
    torch.testing.assert_close(ops.spmm(pattern, weights, b)[0], expected)
    torch.testing.assert_close(ops.dot_attention(pattern, 0 * a, b, b, edge_bias=scores)[0], expected)
