"""Changing one instance, taking it back, copying it, compiling it, and refusing what is not understood."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hf.common import chunked, close, differs, logits, snapshot
from hf.tiny import CACHE, TRAINED, build, configure, rope, tokens
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import ropewalk as rw

CHANGES = {
    "patch": rw.patch,
    "static": lambda model: rw.extend(model, 64, "yarn"),
    "nearfar": lambda model: rw.extend(model, 64),
    "both": lambda model: rw.patch(rw.extend(model, 64)),
}
changes = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
IDS = tokens(40)


@changes
def test_a_change_is_idempotent_and_touches_one_instance(change):
    config = configure("llama")
    model, sibling = LlamaForCausalLM(config).eval(), LlamaForCausalLM(config).eval()
    stock, before, module = logits(sibling, IDS), snapshot(sibling), dict(vars(modeling_llama))
    seed = torch.get_rng_state()
    once = logits(change(model), IDS)
    assert torch.equal(logits(change(model), IDS), once)
    assert torch.equal(logits(sibling, IDS), stock) and snapshot(sibling) == before
    assert vars(modeling_llama) == module and torch.equal(torch.get_rng_state(), seed)
    assert model.state_dict().keys() == sibling.state_dict().keys()
    assert rw.restore(rw.restore(model)).config is config


@changes
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stand_alone(change, duplicate):
    model = change(build())
    expected, clone = logits(model, IDS), duplicate(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert torch.equal(logits(clone, IDS), expected)
    assert torch.equal(logits(rw.restore(clone), IDS), logits(build(), IDS))
    assert clone.config.max_position_embeddings == TRAINED


@pytest.mark.parametrize("name", ["patch", "static", "nearfar"])
def test_compile(name):
    torch.compiler.reset()
    model = CHANGES[name](build(num_hidden_layers=1))
    compiled = torch.compile(model, backend="eager", fullgraph=name != "nearfar")
    close(logits(compiled, IDS), logits(model, IDS))
    close(logits(rw.restore(compiled), IDS), logits(build(num_hidden_layers=1), IDS))


def test_a_second_extension_replaces_the_first():
    model = rw.extend(rw.extend(build(), 128, "linear"), 64, "yarn")
    assert torch.equal(logits(model, IDS), logits(rw.extend(build(), 64, "yarn"), IDS))


def test_restore_keeps_the_users_own_config_changes():
    model = rw.extend(build(), 64, "yarn")
    model.config.use_cache = False
    config = rw.restore(model).config
    assert (config.use_cache, config.max_position_embeddings) == (False, TRAINED)
    assert config.rope_parameters["rope_type"] == "default" and model.model.config is config


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerates_hooks(hook_first):
    hooks = pytest.importorskip("accelerate.hooks")

    def hooked(model):
        hooks.attach_align_device_hook(model, execution_device="cpu")
        return model

    model = CHANGES["both"](hooked(build())) if hook_first else hooked(CHANGES["both"](build()))
    close(logits(model, IDS), logits(rw.extend(build(), 64), IDS))
    assert torch.equal(logits(rw.restore(model), IDS), logits(build(), IDS))


def test_patch_runs_the_kernels_and_builds_no_table():
    model = rw.patch(build())
    with torch.profiler.profile() as profile:
        logits(model, IDS)
    assert not {"aten::cos", "aten::sin", "aten::neg"} & {event.name for event in profile.events()}


def test_patching_twice_applies_the_amplitude_once():
    oss = rope("yarn", 150000.0, factor=32.0, truncate=False, original_max_position_embeddings=4096)
    model = rw.patch(rw.patch(build("gpt_oss", head_dim=64, max_position_embeddings=131072, **oss)))
    projection = model.model.layers[0].self_attn.k_proj
    with torch.no_grad():
        projection.weight.zero_()
        projection.bias.zero_()[0] = 1
        key = model(tokens(2))[CACHE].layers[0].keys[0, 0, 1]
    turned = torch.complex(key[0], key[32])
    assert (turned.abs().item(), turned.angle().item()) == pytest.approx((1.346574, 1), rel=1e-6)


def other(kind, **settings):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=96, **settings)).eval()


def edited_config():
    model = build()
    model.config.rope_parameters["rope_theta"] = 5e5
    return model


def replaced_forward():
    model = build()
    attention = model.model.layers[1].self_attn
    attention.forward = lambda *args, **kwargs: type(attention).forward(attention, *args, **kwargs)
    return model


def ignored_tables():
    model = build()
    fixed = copy.deepcopy(model.model.rotary_emb)

    def own_tables(module, args, kwargs):
        return args, kwargs | {"position_embeddings": fixed(kwargs["hidden_states"], kwargs["position_ids"])}

    model.model.layers[1].self_attn.register_forward_pre_hook(own_tables, with_kwargs=True)
    return model


@pytest.mark.parametrize("change", [rw.patch, CHANGES["nearfar"], lambda model: rw.SinkCache(model, 2, 8)])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: other("gpt2", n_embd=16, n_layer=1, n_head=2), "does not use RoPE"),
        (lambda: other("gptj", n_embd=16, n_layer=1, n_head=2, rotary_dim=4), "one rotary module"),
        (edited_config, "its code rotates otherwise"),
        (replaced_forward, "other code has replaced the forward"),
        (ignored_tables, "layer 1 do not follow its rotary module"),
        (lambda: build().to("meta"), "meta device"),
    ],
)
def test_what_is_not_recognised_is_refused_and_left_alone(change, make, message):
    model = make()
    before = snapshot(model)
    with pytest.raises(rw.RopeError, match=message):
        change(model)
    assert snapshot(model) == before == snapshot(rw.restore(model))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), rw.RopeError, "length must be at least"),
        ((2**40,), rw.RopeError, "past the limit"),
        ((64.0,), TypeError, "length must be an integer"),
        ((64, "yran"), rw.RopeError, "unknown method 'yran'"),
        ((64, 4.0), TypeError, "scaling must be"),
        ((64, rw.Custom([1.0])), rw.RopeError, "1 entries for 8"),
    ],
)
def test_bad_arguments_leave_an_earlier_extension_in_place(arguments, error, message):
    model = rw.extend(build(), 48, "yarn")
    expected, before = logits(model, IDS), snapshot(model)
    with pytest.raises(error, match=message):
        rw.extend(model, *arguments)
    assert snapshot(model) == before and torch.equal(logits(model, IDS), expected)


def test_only_a_model_is_extended():
    with pytest.raises(TypeError, match="must be a transformers model"):
        rw.extend("HuggingFaceTB/SmolLM2-135M", 64)


@pytest.mark.parametrize("change", [*CHANGES.values(), lambda model: rw.SinkCache(model, 2, 8)])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_deleted_model_is_freed_at_once(change, family):
    gc.disable()
    try:
        model = build(family)
        change(model)
        logits(model, IDS)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_no_call_sees_a_probe_or_half_of_a_change():
    model, stop = rw.extend(build("deepseek_v3"), 64, "yarn"), threading.Event()
    allowed = [logits(rw.extend(build("deepseek_v3"), *asked), IDS) for asked in ((64, "yarn"), (128,))]

    def keep_calling():
        found = [logits(model, IDS)]
        while not stop.is_set():
            found.append(logits(model, IDS))
        return found

    with ThreadPoolExecutor(3) as pool:
        calls = pool.submit(keep_calling)
        try:
            list(pool.map(lambda _: rw.SinkCache(model, 2, 8), range(2)))
            close(logits(model, IDS), allowed[0])
            rw.patch(rw.extend(model, 128))
        finally:
            stop.set()
    assert all(any(torch.allclose(got, one, atol=5e-5) for one in allowed) for got in calls.result())


def test_the_first_probe_runs_on_a_clone():
    model, stock, during = build().train(), logits(build(), IDS), []

    def call_the_model(module, args):
        if args[0].shape[1] != IDS.shape[1]:
            with ThreadPoolExecutor(1) as pool:
                during.append((model.training, pool.submit(logits, model, IDS).result()))

    model.model.layers[1].mlp.register_forward_pre_hook(call_the_model)
    rw.SinkCache(model, 2, 8)
    assert during and all(training and torch.equal(got, stock) for training, got in during)


def test_a_patched_model_runs_what_replaces_its_familys_functions(monkeypatch):
    first, own, ran = rw.patch(build(attention="eager")), modeling_llama.eager_attention_forward, []
    logits(first, IDS)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda *a, **k: ran.append(1) or own(*a, **k))
    for model in (first, rw.patch(build(attention="eager")), rw.extend(build(attention="eager"), 64)):
        ran.clear()
        logits(model, IDS[:, :20])
        assert len(ran) == 2


@changes
def test_a_model_that_a_kernel_library_has_patched(change, monkeypatch):
    """As Liger does: an apply function that works in place, and methods bound to the instance."""
    own, expected = modeling_llama.apply_rotary_pos_emb, logits(change(build()), IDS)

    def in_place(q, k, cos, sin):
        return tuple(x.copy_(turned) for x, turned in zip((q, k), own(q, k, cos, sin), strict=True))

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", in_place)
    model = build()
    for module in (model, model.model, model.model.norm, model.model.layers[0].mlp):
        module.forward = types.MethodType(lambda self, *a, **k: type(self).forward(self, *a, **k), module)
    close(logits(change(model), IDS), expected)


def test_a_compiled_static_model_checks_positions_and_caches_as_in_eager_mode():
    torch.compiler.reset()
    model = rw.extend(build(num_hidden_layers=1), 64, "yarn")
    compiled, ids = torch.compile(model, backend="aot_eager", fullgraph=True), tokens(1)
    close(*(logits(one, ids, position_ids=torch.tensor([[63]])) for one in (compiled, model)))
    with pytest.raises(rw.RopeError, match="needs 5001 positions, past the length=64"):
        logits(compiled, ids, position_ids=torch.tensor([[5000]]))
    close(chunked(model, IDS[:, 1:], 39, chunked(compiled, IDS[:, :1], 1)[1])[0], logits(model, IDS)[:, 1:])


def test_a_static_model_compiles_whole_on_other_devices():
    torch.compiler.reset()
    model = rw.extend(build(num_hidden_layers=1), 64, "yarn").to("meta")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert logits(compiled, IDS.to("meta"), use_cache=False).shape[:2] == IDS.shape


@pytest.mark.parametrize("change", [lambda model: model, rw.patch], ids=["static", "patched"])
def test_an_exported_static_model_checks_positions_without_ropewalk(change):
    model, ids = change(rw.extend(build(num_hidden_layers=1), 64, "yarn")), tokens(2)
    inputs = {"position_ids": torch.tensor([[62, 63]]), "attention_mask": torch.ones_like(ids), "use_cache": False}
    exported = torch.export.export(model, (ids,), inputs).module()
    assert "ropewalk" not in exported.code
    close(logits(exported, ids, **inputs), logits(model, ids, **inputs))
    with pytest.raises(RuntimeError, match=r"assertion failed.* (63|64)"):
        exported(ids, **inputs | {"position_ids": torch.tensor([[63, 64]])})


def test_choosing_another_attention_function_keeps_the_extension():
    model = rw.extend(build(), 64)
    expected = logits(model, IDS)
    model.set_attn_implementation("eager")
    close(logits(model, IDS), expected)
    assert rw.restore(model).config._attn_implementation == "eager"
    differs(logits(model, IDS), expected)


def test_a_pickle_makes_its_masks_from_the_first_call_in_a_new_process(tmp_path):
    model, mask = rw.extend(build("gemma3"), 64), (torch.arange(40) > 5).long()[None]
    torch.save((model, IDS, mask, logits(model, IDS, attention_mask=mask)), tmp_path / "model.pt")
    script = """import sys, torch
model, ids, mask, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(ids, attention_mask=mask).logits, expected)"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


def test_a_patched_model_refuses_the_cache_of_an_extension():
    model = rw.extend(build(), 64, "yarn")
    _, cache = chunked(model, IDS, 40)
    with pytest.raises(rw.RopeError, match="start from an empty cache"):
        chunked(rw.patch(rw.restore(model)), IDS[:, :1], 1, cache)


def test_restore_keeps_a_wrapper_that_came_later():
    model, calls = rw.extend(build(), 64), []
    inner = model.forward
    model.forward = lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs)
    assert torch.equal(logits(rw.restore(model), IDS), logits(build(), IDS)) and calls
