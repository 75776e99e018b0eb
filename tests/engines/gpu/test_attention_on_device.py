"""Attention and extended models on a real GPU, against the same calls on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import ropewalk as rw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROPE, METHOD = rw.Rope(128, 5e5), rw.NearFar(1024)
SCORED = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


def inputs(queries, keys, dtype=torch.bfloat16, rows=2):
    torch.manual_seed(0)
    return [torch.randn(rows, n, heads, 128).to(dtype) for n, heads in ((queries, 8), (keys, 2), (keys, 2))]


def attend(*arrays, **options):
    return rw.attend(ROPE, *arrays, METHOD, layout="bshd", **options)


@pytest.mark.parametrize("queries", [1, 300, 5000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_prompts_and_decoding(queries, dtype, tolerance):
    arrays = inputs(queries, 5000, dtype)
    expected = attend(*(x.double() for x in arrays), lengths=[5000, 3100])
    for _ in range(2):  # the second call takes the direct launcher
        found = attend(*(x.cuda() for x in arrays), lengths=[5000, 3100])
        assert_close(found.cpu().double(), expected, atol=tolerance, rtol=0)


def test_a_cuda_graph_follows_the_lengths_on_the_device():
    arrays = inputs(1, 6000)
    on_gpu, lengths = [x.cuda() for x in arrays], torch.tensor([10, 20], device="cuda")
    attend(*on_gpu, lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(*on_gpu, lengths=lengths)
    for values in ([6000, 0], [1025, 4097]):
        lengths.copy_(torch.tensor(values))
        graph.replay()
        assert_close(out.cpu(), attend(*arrays, lengths=values), atol=4e-3, rtol=0)
    lengths[0] = 6001
    graph.replay()
    assert out[0].isnan().all() and not out[1].isnan().any()


def test_compiled():
    arrays, lengths = [x.cuda() for x in inputs(1, 3000)], torch.tensor([3000, 1500], device="cuda")
    assert_close(torch.compile(attend, fullgraph=True)(*arrays, lengths=lengths), attend(*arrays, lengths=lengths))


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "gemma3_text"])
@pytest.mark.parametrize("method", ["nearfar", "stepwise", "yarn"])
def test_a_padded_batch_with_beams(family, method):
    from hf.common import left_padded
    from hf.tiny import build, tokens

    ids, mask = left_padded([tokens(length, seed=length)[0] for length in (90, 28)])
    runs = []
    for device in ("cpu", "cuda"):
        model = rw.patch(rw.extend(build(family).to(device), 128, method))
        runs.append(model.generate(ids.to(device), attention_mask=mask.to(device), num_beams=2, **SCORED))
    assert_close(torch.stack(runs[1].logits).cpu(), torch.stack(runs[0].logits), atol=2e-4, rtol=0)


@pytest.mark.parametrize("cache", ["static", "offloaded"])
@pytest.mark.parametrize("method", ["nearfar", "yarn"])
def test_other_caches(cache, method):
    from hf.tiny import build, tokens

    model, ids = rw.extend(build().cuda(), 128, method), tokens(70).cuda()
    plain, other = (model.generate(ids, **options, **SCORED) for options in ({}, {"cache_implementation": cache}))
    assert_close(torch.stack(other.logits), torch.stack(plain.logits), atol=2e-4, rtol=0)


def test_a_sink_cache_and_gradients():
    from hf.common import chunked
    from hf.tiny import build, tokens

    found = []
    for device in ("cpu", "cuda"):
        model, ids = rw.extend(build().to(device), 128), tokens(80).to(device)
        streamed, _ = chunked(model, ids, [50, *[1] * 30], rw.SinkCache(model, 3, 9))
        (gradient,) = torch.autograd.grad(model(ids, labels=ids).loss, model.get_input_embeddings().weight)
        found.append((streamed.cpu(), gradient.cpu()))
    assert_close(*found, atol=2e-4, rtol=0)


def test_memory_is_linear_in_the_prompt():
    from hf.tiny import build, tokens

    model, peaks = rw.extend(build(max_position_embeddings=16384).cuda().bfloat16(), 2**18), []
    for length in (2**15, 2**18):
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad():
            assert model(tokens(length).cuda(), logits_to_keep=1).logits.isfinite().all()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 9 * peaks[0]


def test_a_static_extension_compiles_whole():
    from hf.tiny import build, tokens

    model, ids = rw.patch(rw.extend(build(num_hidden_layers=1).cuda(), 128, "yarn")), tokens(70).cuda()
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_close(compiled(ids).logits, model(ids).logits, atol=2e-4, rtol=0)
