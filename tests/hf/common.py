"""Ways to run a model, and oracles for the methods that share no code with them."""

import copy
from dataclasses import replace

import torch
from attention import dense
from attention.dense import step_end
from hf.tiny import CACHE, TRAINED, build
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import ropewalk as rw


def logits(model, ids, **options):
    with torch.no_grad():
        return model(ids, **options).logits


def chunked(model, ids, sizes, cache=None, mask=None):
    """The logits of `ids` fed in chunks of these sizes, and the cache."""
    parts, seen = [], 0 if cache is None else int(cache.get_seq_length())
    for chunk in ids.split(sizes, dim=1):
        seen += chunk.shape[1]
        options = {CACHE: cache} | ({} if mask is None else {"attention_mask": mask[:, :seen]})
        with torch.no_grad():
            output = model(chunk, use_cache=True, **options)
        cache = output[CACHE]
        parts.append(output.logits)
    return torch.cat(parts, dim=1), cache


def close(first, second):
    torch.testing.assert_close(first, second, atol=5e-5, rtol=1e-5)


def differs(first, second):
    assert (first - second).abs().max() > 1e-3


def left_padded(rows):
    """Ids and mask from rows of different lengths."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return ids, (ids != 0).long()


def snapshot(model):
    """Every attribute of every module by identity, and the config by value."""
    modules = {name: {key: id(value) for key, value in vars(m).items()} for name, m in model.named_modules()}
    hooks = [len(module._forward_hooks) for module in model.modules()]
    return modules, hooks, copy.deepcopy(model.config.to_dict())


def by_recomputation(family, ids, parameters, **settings):
    """Stock logits of a one-layer model, each token's under `parameters(its step's end)`.

    With one layer the keys depend on the tokens alone, so converting them must equal computing them afresh.
    """
    ends = [step_end(position, TRAINED) for position in range(ids.shape[1])]
    runs = {end: logits(build(family, num_hidden_layers=1, **settings, **parameters(end)), ids) for end in set(ends)}
    return torch.stack([runs[end][:, position] for position, end in enumerate(ends)], dim=1)


def densely(model, method, positions=None):
    """A stock model, changed to attend by the dense reference."""
    config = model.config.get_text_config()
    ropes, capped = rw.load_layers(config), config._attn_implementation == "eager"

    def attend(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **options):
        rope = ropes[module.layer_idx]
        if getattr(config, "rope_interleave", False):  # its apply function writes the pairs as halves
            rope = replace(rope, pairing="half")
        visible = [None] * len(q) if mask is None else (mask[:, 0] == 0).expand(len(q), -1, -1)
        causal = module.is_causal and getattr(config, "is_causal", True)
        sees_far = rope is not None and (mask is None or bool(visible[0][-1, : -method.trained_length].any()))
        start = getattr(config, "qk_nope_head_dim", 0)
        rope = replace(rope, head_dim=q.shape[-1], rotary_start=start) if sees_far else rw.Rope(q.shape[-1])
        options = {"scale": scaling, "cap": softcap if capped else None, "sinks": s_aux, "causal": causal}
        options |= {"method": method, "positions": positions} if sees_far else {"method": None}
        rows = [
            dense.attention(rope, *row, visible=seen, **options) for *row, seen in zip(q, k, v, visible, strict=True)
        ]
        return torch.stack(rows).transpose(1, 2).to(q.dtype), None

    AttentionInterface.register(name := f"dense{id(model)}", attend)
    AttentionMaskInterface.register(name, eager_mask)
    config._attn_implementation = name
    return model
