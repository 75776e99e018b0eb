"""PyTorch: autograd, and everything that must see through the call."""

import io

import backends
import numpy as np
import pytest
import reference
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ropewalk as rw
from ropewalk.engines.signature import plain_signature

ROPE = rw.Rope(16, scaling=rw.YaRN(4, 64), rotary_dim=12)
POSITIONS = torch.tensor([3, -7, 2**31 - 1, 0, 100_000])


def inputs(seq=5, heads=3, **options):
    generator = torch.Generator().manual_seed(seq)
    return tuple(torch.randn(2, seq, n, 16, generator=generator, **options) for n in (heads, 1))


def call(q, k, positions=POSITIONS):
    return ROPE(q, k, positions=positions, layout="bshd", scale=(0.5, 1.0))


def with_gradients(function, q, k, *arguments):
    q, k = q.clone().requires_grad_(), k.clone().requires_grad_()
    results = function(q, k, *arguments)
    return results, torch.autograd.grad(sum((x.sin()).sum() for x in results), (q, k))


class Model(torch.nn.Module):
    def forward(self, q, k, positions):
        return call(q, k, positions)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_gradcheck(name):
    with backends.activate(name) as backend:
        q, k = (x[:1, :2].to(backend.device).requires_grad_() for x in inputs(heads=1, dtype=torch.float64))
        positions = POSITIONS[1:3].to(backend.device)
        options = {"check_batched_grad": True, "fast_mode": name == "triton"}
        assert gradcheck(call, (q, k, positions), check_forward_ad=True, **options)
        assert gradgradcheck(call, (q, k, positions), **options)


def test_gradients_of_the_other_members():
    k = inputs(dtype=torch.float64)[1].requires_grad_()
    assert gradcheck(lambda k: ROPE.shift(k, by=9, layout="bshd"), k)
    assert gradcheck(lambda k: ROPE.invert(k, offset=torch.tensor([1, 5]), layout="bshd"), k)
    assert gradcheck(lambda k: ROPE.convert(k, to=rw.Rope(16, rotary_dim=12), offset=4, layout="bshd"), k)


def test_gradients_reach_float_positions():
    positions = torch.tensor([0.3, 1.5, -2.25, 7.0, 99.9], dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda p: call(*inputs(dtype=torch.float64), p), positions)


def test_only_positions_are_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call(*inputs(requires_grad=True))
    assert [x.data_ptr() for x in saved] == [POSITIONS.data_ptr()]


def test_an_unused_or_constant_array():
    q, k = inputs(requires_grad=True)
    call(q, k)[1].sum().backward()
    assert q.grad is None
    assert_close(k.grad, ROPE.invert(torch.ones_like(k), positions=POSITIONS, layout="bshd") * gains() ** 2)
    assert [x.requires_grad for x in call(q, k.detach())] == [True, False]


def gains():
    return torch.tensor([ROPE.amplitude] * 12 + [1] * 4)


def test_expanded_inputs_and_gradients():
    base = inputs()[1].requires_grad_()
    before = base.detach().clone()
    ROPE(base.expand(2, 5, 4, 16), offset=3, layout="bshd").sum().backward()
    (single,) = torch.autograd.grad(ROPE(base, offset=3, layout="bshd"), base, torch.ones(2, 5, 1, 16))
    assert_close(base.grad, 4 * single)
    assert torch.equal(base, before)


def test_out_never_corrupts_autograd():
    q = inputs(requires_grad=True)[0]
    for source, out in ((q, q), (q, torch.empty_like(q)), (q.detach().clone(), q * 2)):
        with pytest.raises(rw.RopeError, match="autograd"):
            ROPE(source, layout="bshd", out=out)
    constant = inputs()[0]
    product = (q * constant).sum()
    ROPE(constant, offset=1, layout="bshd", out=constant)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_positions_made_in_inference_mode():
    with torch.inference_mode():
        positions = POSITIONS.clone()
    assert_close(with_gradients(call, *inputs(), positions), with_gradients(call, *inputs()))


def test_a_gradient_known_to_be_zero():
    q = inputs(requires_grad=True)[0]
    ROPE(q, layout="bshd").sgn().sum().backward()
    assert torch.equal(q.grad, torch.zeros_like(q))


def test_a_call_is_not_mistaken_for_the_last_one():
    q = inputs(heads=5)[0]
    expected = ROPE(q.numpy(), offset=2, layout="bshd")
    own = q.clone()
    ROPE(own, offset=2, layout="bshd", out=own)
    for out in (torch.empty_like(q), torch.empty(2, 5, 5, 32)[..., :16], torch.empty_like(q).transpose(1, 2)):
        np.testing.assert_array_equal(ROPE(q, offset=2, layout="bshd", out=out), expected)
    for _ in range(2):
        for rope, x in ((ROPE, q), (rw.Rope(16), q), (ROPE, q.transpose(1, 2)), (ROPE, q.double())):
            assert_close(rope(x, offset=2, layout="bshd").numpy(), rope(x.numpy(), offset=2, layout="bshd"))
    leaf = q.clone().requires_grad_()
    with torch.no_grad():
        assert not ROPE(leaf, layout="bshd").requires_grad
    assert ROPE(leaf, layout="bshd").requires_grad


def test_freed_storage():
    q = inputs()[0]
    q.untyped_storage().resize_(0)
    with pytest.raises(rw.RopeError, match="no memory"):
        ROPE(q, layout="bshd")


def test_compile_with_symbolic_numbers():
    def step(q, k, gain, offsets):
        first = ROPE(q, offset=offsets, layout="bshd", scale=q.shape[-1] ** -0.5)
        return first, rw.attention_inputs(ROPE, q, k, layout="bshd", q_norm=k[0, 0, 0], q_scale=gain)[:2]

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for gain, offsets in ((0.5, [3, 4]), (0.25, [5, 6]), (0.25, [70, 80])):
        assert_close(compiled(*inputs(), gain, offsets), step(*inputs(), gain, offsets))


def test_a_lazily_negated_view():
    q = inputs()[0]
    assert_close(ROPE(torch.complex(q, q).conj().imag, offset=2, layout="bshd"), -ROPE(q, offset=2, layout="bshd"))


@pytest.mark.parametrize("heads", [3, 2048], ids=["fused", "operator"])
def test_compile(heads):
    compiled = torch.compile(call, fullgraph=True)
    q, k = inputs(heads=heads)
    assert_close(with_gradients(compiled, q, k, POSITIONS), with_gradients(call, q, k))
    with torch.inference_mode():
        assert_close(compiled(q, k, POSITIONS + 1), call(q, k, POSITIONS + 1))


def test_the_operator_keeps_its_strides_under_a_dispatch_mode():
    q = inputs(heads=2048)[0].transpose(1, 2)
    compiled = torch.compile(lambda q: ROPE(q, offset=4, layout="bhsd") * 2, fullgraph=True)
    assert_close(compiled(q), ROPE(q, offset=4, layout="bhsd") * 2)
    form = plain_signature("bhsd", 1, False, False, 1, ())
    with FlopCounterMode(display=False):
        (found,) = torch.ops.ropewalk.rotate([q], ROPE._plan.serialized, form.serialized, 4, [0.0, 0.0])
    assert found.stride() == q.stride()


def test_compile_with_dynamic_shapes_and_offsets():
    def step(q, k, offset):
        return ROPE(q, k, offset=offset, layout="bshd", scale=0.5)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    assert_close(with_gradients(compiled, *inputs(7), 11), with_gradients(step, *inputs(7), 11))
    with torch.compiler.set_stance("fail_on_recompile"):
        for seq, offset in ((9, 2**30), (3000, 5)):
            assert_close(with_gradients(compiled, *inputs(seq), offset), with_gradients(step, *inputs(seq), offset))


def test_compile_tells_ropes_apart_and_serves_every_member():
    def everything(rope, k, positions):
        where = {"positions": positions, "layout": "bshd"}
        in_place = k.clone()
        rope(in_place, out=in_place, **where)
        moved = rope.shift(k, by=3, layout="bshd"), rope.invert(k, **where), rope.convert(k, to=ROPE, **where)
        return in_place, moved, rope.cos_sin(positions), rope.angles(positions), rope.query_scale(positions)

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for base, heads in ((100, 2), (5000, 2), (5000, 2048)):
        arguments = rw.Rope(16, base, rotary_dim=12, query_scaling=(0.1, 8)), inputs(heads=heads)[0], POSITIONS
        assert_close(compiled(*arguments), everything(*arguments))


def test_at_length_inside_compile_runs_eagerly():
    rope = rw.Rope(16, scaling=rw.DynamicNTK(2, 4))

    def step(q):
        return rope.at_length(q.shape[1])(q, layout="bshd")

    compiled = torch.compile(step, backend="aot_eager")
    for seq in (3, 9, 12):
        assert_close(compiled(inputs(seq)[0]), step(inputs(seq)[0]))
    torch.compiler.reset()
    with pytest.raises(Exception, match="outside the compiled function"):
        torch.compile(step, fullgraph=True, backend="aot_eager")(inputs()[0])


def test_compile_reports_bad_shapes():
    with pytest.raises(rw.RopeError, match="positions has shape"):
        torch.compile(call, backend="aot_eager")(*inputs(), POSITIONS[:4])
    torch.compiler.reset()
    with pytest.raises(Exception, match="positions has shape"):
        torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs(), POSITIONS[:4])


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    seq = torch.export.Dim("seq")
    program = torch.export.export(
        Model(), (*inputs(), POSITIONS), dynamic_shapes=[{1: seq}, {1: seq}, {0: seq}], strict=strict
    )
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    assert "ops.ropewalk" not in program.graph_module.code
    longer = (*inputs(9), torch.arange(9) * 10**8)
    assert_close(torch.export.load(buffer).module()(*longer), call(*longer))


def test_onnx():
    runtime = pytest.importorskip("onnxruntime")
    seq = torch.export.Dim("seq")
    program = torch.onnx.export(Model().eval(), (*inputs(), POSITIONS), dynamic_shapes=[{1: seq}, {1: seq}, {0: seq}])
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    q, k, positions = (x.numpy() for x in (*inputs(9), torch.arange(-4, 5) * 500_000_003))
    found = session.run(None, {"q": q, "k": k, "positions": positions})
    reference.assert_close(found[0], 0.5 * reference.rotate(ROPE, q, positions), "float32")
    reference.assert_close(found[1], reference.rotate(ROPE, k, positions), "float32")


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_of_a_batch_with_either_exporter(dynamo, tmp_path):
    batch = rw.RopeBatch([ROPE, rw.Rope(16, 500, rotary_dim=12)])

    class Batched(torch.nn.Module):
        def forward(self, q, positions, which):
            return batch(q, positions=positions, which=which, layout="bshd")

    arguments = {"q": inputs()[0], "positions": POSITIONS, "which": torch.tensor([1, 0])}
    path = tmp_path / "model.onnx"
    torch.onnx.export(Batched().eval(), tuple(arguments.values()), path, input_names=list(arguments), dynamo=dynamo)
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    (found,) = session.run(None, {name: x.numpy() for name, x in arguments.items()})
    assert_close(torch.from_numpy(found), Batched()(**arguments), rtol=0, atol=2e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
def test_jit_trace():
    traced = torch.jit.trace(call, (*inputs(), POSITIONS))
    other = (*inputs(7), torch.arange(7) + 50)
    assert_close(traced(*other), call(*other))


def test_function_transforms():
    q, k = inputs()
    assert_close(torch.func.jvp(call, (q, k), (2 * q, 3 * k))[1], call(2 * q, 3 * k))
    found = torch.func.grad(lambda *x: sum(y.sin().sum() for y in call(*x)), (0, 1))(q, k)
    assert_close(found, with_gradients(call, q, k)[1])
    rows = torch.stack([POSITIONS, POSITIONS // 2])
    mapped = torch.func.vmap(lambda x, p: ROPE(x, positions=p, layout="thd"))(q, rows)
    assert_close(mapped, ROPE(q, positions=rows, layout="bshd"))
    with forward_ad.dual_level():
        dual = ROPE(forward_ad.make_dual(q, 2 * q), offset=3, layout="bshd")
        assert_close(forward_ad.unpack_dual(dual).tangent, ROPE(2 * q, offset=3, layout="bshd"))


def test_jvp_inside_compile():
    q, k = inputs(heads=2048)
    tangents = torch.compile(lambda q, k: torch.func.jvp(call, (q, k), (q, k))[1], backend="aot_eager")(q, k)
    assert_close(tangents, call(q, k))


def test_autocast_changes_nothing(mutable):
    x = mutable.put(np.eye(128, dtype=np.float32)[[0, 0], None])
    with torch.autocast(mutable.device, torch.bfloat16):
        found = rw.Rope(128)(x, positions=[256, 257], layout="thd")
    assert mutable.get(found)[:, 0, 0] == pytest.approx([-0.039791, 0.819306], abs=1e-6)


def test_meta_tensors():
    q, k = call(*(x.to("meta") for x in (*inputs(dtype=torch.bfloat16), POSITIONS)))
    assert (q.device.type, q.dtype, q.shape, k.shape) == ("meta", torch.bfloat16, (2, 5, 3, 16), (2, 5, 1, 16))
    with torch.device("meta"):
        built = rw.Rope(16, 123.0)
    assert built(torch.ones(1, 1, 16), layout="thd").tolist() == [[[1] * 16]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    q, k = inputs(requires_grad=True)
    sum(x.sin().sum() for x in checkpoint(call, q, k, use_reentrant=reentrant)).backward()
    assert_close((q.grad, k.grad), with_gradients(call, *inputs())[1])


def test_a_tensor_subclass_sees_the_operations():
    class Tagged(torch.Tensor):
        pass

    q, k = inputs()
    found = call(q.as_subclass(Tagged), k)[0]
    assert type(found) is Tagged
    assert_close(found.as_subclass(torch.Tensor), call(q, k)[0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_and_sparse_tensors_are_refused(layout):
    nested = torch.nested.nested_tensor([torch.ones(n, 2, 16) for n in (3, 5)], layout=layout)
    ROPE(inputs()[0], layout="bshd")  # so that there is a recent call to compare with
    for x, message in ((nested, "nested tensor"), (inputs()[0].to_sparse(), "to_dense")):
        with pytest.raises(rw.RopeError, match=message):
            ROPE(x, layout="bshd")
        with pytest.raises(rw.RopeError, match=message):
            rw.rotate(x, angles=torch.ones(5, 8), layout="bshd")
        with pytest.raises(rw.RopeError, match=message):
            ROPE.cos_sin(x)
        with pytest.raises(rw.RopeError, match=message):
            rw.attend(ROPE, inputs()[0], x, x, None, layout="bshd")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", ["k", "out", "positions"])
def test_a_nested_tensor_after_a_dense_one_is_refused_in_a_repeated_call(name):
    def rotate(k, out, positions):
        return ROPE(q, k, positions=positions, layout="bshd", out=(q, out))

    q, k = inputs()
    operands = {"k": k, "out": k.clone(), "positions": POSITIONS.repeat(2, 1)}
    rotate(**operands)
    with pytest.raises(rw.RopeError, match="is a nested tensor"):
        rotate(**operands | {name: torch.nested.nested_tensor(list(operands[name]))})


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_a_compiled_write_to_a_stacked_cache_checks_its_indices(backend_name):
    batch = rw.RopeBatch([ROPE, ROPE])

    def step(x, cache, slots, which):
        return rw.attention_inputs(batch, x, x, x, layout="thd", cache=cache, slots=slots, which=which)[0]

    compiled = torch.compile(step, fullgraph=True, backend=backend_name)
    x, cache, expected = inputs(seq=2)[1][0], torch.zeros(2, 8, 1, 16), torch.zeros(2, 8, 1, 16)
    for slots, which, message in (([0, 99], 1, "holds 99"), ([3, 3], 1, "more than once"), ([0, 1], 2, "which holds")):
        with pytest.raises(rw.RopeError, match=message):
            compiled(x, cache, torch.tensor(slots), torch.tensor([0, which]))
    assert not cache.any()
    indices = torch.tensor([5, -1]), torch.tensor([0, 1])
    assert_close((compiled(x, cache, *indices), cache), (step(x, expected, *indices), expected))
