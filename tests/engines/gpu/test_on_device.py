"""What only a real GPU can show. The test matrix runs on it too, as the backend "triton"."""

import pytest
import torch
from torch.testing import assert_close

import ropewalk as rw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROPE = rw.Rope(128, 5e5, rw.YaRN(4, 8192))


def inputs(tokens, dtype=torch.float32):
    return *(torch.randn(tokens, heads, 128, device="cuda", dtype=dtype) for heads in (32, 8)), torch.arange(
        tokens
    ).cuda()


def call(q, k, positions):
    return ROPE(q, k, positions=positions, layout="thd")


@pytest.mark.parametrize("tokens", [1, 33, 700, 3000, 9000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tiling_matches_the_cpu(tokens, dtype):
    arguments = inputs(tokens, dtype)
    expected = call(*(x.cpu() for x in arguments))
    for _ in range(2):  # the second call takes the direct launcher
        assert_close(call(*arguments), expected, check_device=False)


def test_no_host_read():
    arguments = inputs(5)
    expected = call(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = call(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected)


def test_a_graph_replayed_with_new_positions():
    q, k, positions = inputs(5)
    call(q, k, positions)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = call(q, k, positions)
    positions += 1_000_000
    graph.replay()
    assert_close(found, call(q, k, positions))


def test_past_two_to_the_31_elements():
    x = torch.randn(524289, 32, 128, device="cuda", dtype=torch.bfloat16)
    alone = ROPE(x[-1:], offset=524288, layout="thd")
    assert_close(ROPE(x, layout="thd", out=x)[-1:], alone)


def test_an_unaligned_view_after_an_aligned_one():
    store = torch.randn(4 * 8 * 128 + 1, device="cuda")
    for x in (store[:-1].view(4, 8, 128), store[:-1].view(4, 8, 128), store[1:].view(4, 8, 128)):
        assert_close(ROPE(x, offset=3, layout="thd"), ROPE(x.cpu(), offset=3, layout="thd"), check_device=False)


@pytest.mark.parametrize("tokens", [2, 512])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(tokens, mode):
    torch.compiler.reset()
    rope = rw.Rope(128, 1000 + tokens + len(mode))  # not yet on the device
    compiled = torch.compile(lambda x, p: rope(x, positions=p, layout="thd"), fullgraph=True, dynamic=False, mode=mode)
    for _ in range(3):
        q, _, positions = inputs(tokens)
        assert_close(compiled(q, positions), rope(q, positions=positions, layout="thd"))
