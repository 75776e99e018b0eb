"""What PyTorch adds to `attend`: gradients, compilation, and the options that models need."""

import pytest
import torch
from attention import dense
from torch.testing import assert_close

import ropewalk as rw
from ropewalk.attention import torch as attention
from ropewalk.attention.blocks import Softmax, Tokens
from ropewalk.attention.sinks import Sinks

ROPE, METHOD = rw.Rope(16, 100.0), rw.NearFar(32)


def inputs(queries, keys, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(1, heads, count, 16).to(dtype) for heads, count in ((4, queries), (2, keys), (2, keys))]


@pytest.mark.parametrize("method", [METHOD, rw.DynamicYaRN(32)], ids=["nearfar", "stepwise"])
@pytest.mark.parametrize("way", ["backward", "func", "compiled"])
def test_gradients(method, way):
    arrays = [x.requires_grad_() for x in inputs(60, 60, torch.float64)]
    expected = torch.autograd.grad(dense.attention(ROPE, *(x[0] for x in arrays), method).square().sum(), arrays)

    def loss(*arrays):
        return rw.attend(ROPE, *arrays, method, layout="bhsd").square().sum()

    if way == "func":
        assert_close(torch.func.grad(loss, (0, 1, 2))(*arrays), expected)
    else:
        torch.compiler.reset()
        function = torch.compile(loss, backend="aot_eager") if way == "compiled" else loss
        assert_close(torch.autograd.grad(function(*arrays), arrays), expected)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_call_follows_its_length_its_rope_and_its_method(dynamic):
    def call(rope, method, q, k, v, lengths):
        return rw.attend(rope, q, k, v, method, layout="bhsd", lengths=lengths, scale=0.3)

    torch.compiler.reset()
    compiled, arrays = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic), inputs(1, 100)
    settings = [
        (ROPE, METHOD),
        (rw.Rope(16, 50.0, rw.Linear(2)), METHOD),
        (ROPE, rw.NearFar(40)),
        (ROPE, rw.DynamicYaRN(32)),
    ]
    for rope, method in settings:
        for lengths in (torch.tensor([100]), torch.tensor([45])):
            assert torch.equal(compiled(rope, method, *arrays, lengths), call(rope, method, *arrays, lengths))
    assert torch.equal(compiled(ROPE, METHOD, *arrays, 70), call(ROPE, METHOD, *arrays, 70))


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_soft_cap_learned_sinks_and_a_window(name, queries):
    import backends

    arrays, logits = inputs(queries, 150, torch.float16), torch.tensor([0.0, 1.0, 3.0, -2.0])
    own = torch.arange(150 - queries, 150)[:, None] - torch.arange(150)
    cases = [(METHOD, METHOD, None), (Sinks(0, 70), None, (own >= 0) & (own <= 70))]
    with backends.activate(name) as backend:
        q, k, v = (x.to(backend.device) for x in arrays)
        softmax = Softmax(0.5, cap=2.0, sinks=logits.to(backend.device))
        for method, reference, visible in cases:
            if queries == 1:
                out = attention.decode(method, ROPE, softmax, [(0, 150)], q, k, v)
            else:
                attention.attend_sequence(method, ROPE, softmax, Tokens(150, queries), q, k, v, out := q * 0)
            expected = dense.attention(ROPE, *(x[0] for x in arrays), reference, 0.5, 2.0, logits, visible)
            assert_close(out[0].cpu().double(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("tokens", [4096, 12288])
def test_beside_its_arguments_a_prompt_takes_less_memory_than_its_keys(tokens):
    q, k, v = (torch.randn(1, 2, tokens, 16) for _ in range(3))
    with torch.profiler.profile(profile_memory=True) as profile:
        out = rw.attend(ROPE, q, k, v, rw.NearFar(1024), layout="bhsd")
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    used = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()
    assert out.nbytes <= used < out.nbytes + k.nbytes + torch.get_num_threads() * 2**18  # and flash's own buffers


def test_heads_too_wide_for_shared_memory_decode_in_tiles(monkeypatch):
    launch = pytest.importorskip("ropewalk.engines.gpu.attention_launch")
    monkeypatch.setattr(attention, "gpu_kernels", lambda device: launch)
    monkeypatch.setattr(launch, "_properties", lambda device: (84, 100 << 10))  # as on sm_86
    monkeypatch.setattr(launch, "takes_token", launch.takes_token.__wrapped__)
    assert attention.can_decode(ROPE, Softmax(1.0), *inputs(1, 60))
    rope, (q, k, v) = rw.Rope(512), (x.repeat(1, 1, 1, 32) / 4 for x in inputs(1, 60))
    assert not attention.can_decode(rope, Softmax(1.0), q, k, v)
    expected = dense.attention(rope, *(x[0].double() for x in (q, k, v)), METHOD)
    assert_close(rw.attend(rope, q, k, v, METHOD, layout="bhsd")[0], expected.float())
