"""`SinkCache`: endless generation from the first few tokens and a window of the latest (arXiv 2309.17453)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ropewalk.attention.method import Method
from ropewalk.attention.sinks import Sinks
from ropewalk.errors import RopeError, integer
from ropewalk.hf import masks, sequences
from ropewalk.hf.calls import DecoderCall, current
from ropewalk.hf.changes import change
from ropewalk.hf.decoder import DecoderHooks
from ropewalk.hf.extension import Extension, LayerMethod, identity_rope
from ropewalk.hf.parts import locate
from ropewalk.hf.rotary import LayerRopes, on_channels
from ropewalk.hf.sequences import SubBatch
from ropewalk.readers.sources import as_mapping
from ropewalk.scaling import LongRoPE
from ropewalk.writers.config import native_context


class SinkLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """The latest `sinks + window` columns, with each row's sinks in place of the first once the row has outgrown them.

    Keys stay as the model rotated them, so no rounding adds up.
    """

    is_croppable = False

    def __init__(self, sinks: int, window: int, is_sliding: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sinks, self.capacity, self.is_sliding = sinks, sinks + window, is_sliding
        self.reset()

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = False
        self.cumulative_length = 0
        self.padding: list[int] | None = None
        """How many columns come before each row's first token."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        self.cumulative_length += key_states.shape[-2]
        if self.cumulative_length > self.capacity:
            self.keys, self.values = self._evict(keys), self._evict(values)
        return keys, values

    def _evict(self, states: Tensor) -> Tensor:
        width = states.shape[-2]
        # Where each row starts in `states`. Once that column is gone, its sinks are the first.
        starts = [max(padding - (self.cumulative_length - width), 0) for padding in self.padding or [0]]
        heads = [min(start, width - self.capacity) for start in starts]
        if len(set(heads)) == 1:
            sinks = states[..., heads[0] : heads[0] + self.sinks, :]
        else:
            sinks = torch.stack([row[:, head : head + self.sinks] for row, head in zip(states, heads, strict=True)])
        return torch.cat([sinks, states[..., self.sinks - self.capacity :, :]], dim=-2)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = min(self.cumulative_length, self.capacity)
        return held + query_length, self.cumulative_length - held

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise RopeError("a SinkCache cannot be cropped, as assisted decoding needs: it has dropped older tokens")

    def _map_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.keys is not None and self.values is not None:
            self.keys, self.values = change(self.keys), change(self.values)
            self.padding = self.padding and change(torch.tensor(self.padding, device="cpu")).tolist()

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_rows(lambda x: x[torch.as_tensor(indices).to(x.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_rows(lambda x: x.repeat_interleave(repeats, dim=0))


class SinkCache(Cache):
    """A cache for endless `generate()` in bounded memory. The model forgets all but the sinks and the window.

    A token sees itself, the `window` tokens before it and its row's first `sinks`, however the input is cut. In calls
    with this cache the model computes exact angles, since transformers' float32 ones decay as positions grow. Other
    calls are unaffected, and `restore(model)` removes the hooks.

    Args:
        model: a transformers causal model.
        sinks: how many of the first tokens to keep. Models park spare attention on them, and collapse without.
        window: how many of the latest tokens to keep. With `sinks`, at most the model's length.
    """

    def __init__(self, model: Any, sinks: int = 4, window: int = 1020) -> None:
        self.method = Sinks(integer("sinks", sinks, minimum=0), integer("window", window))
        parts, capacity = locate(model), self.method.unchanged_length
        if not all(getattr(module, "is_causal", True) for module in parts.attention):
            raise RopeError("a SinkCache needs a causal model")
        ropes = _ropes_for(parts.decoder, capacity)
        hooks = change(model, sinks=True)
        assert hooks.extension is not None
        config, attending = parts.decoder.config, {}
        current_ropes = hooks.extension.ropes_at(capacity) or native_context(hooks.change.stock_config).layers
        layers: list[Any] = DynamicCache(config=config).layers
        for index, width in hooks.change.head_dims.items():
            holder = index if index < len(layers) else _shared_cache_layer(config, index, len(layers))
            if _outgrows(layers[holder], capacity):
                layers[holder] = SinkLayer(sinks, window, layers[holder].is_sliding)
                attending[index] = LayerMethod(self.method, identity_rope(width), None)
                if (rope := ropes[index]) and (own := current_ropes[index]):
                    gain = rope.softmax_scale_factor / own.softmax_scale_factor
                    attending[index] = LayerMethod(
                        self.method, on_channels(rope, hooks.change.placements[index].channels), None, gain
                    )
        super().__init__(layers=layers)
        self.made_for = hooks.identity, hooks.extension.cache_tag
        self.extension = replace(hooks.extension, ropes=ropes, length=None, layers=attending)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if getattr(current.call, "cache", None) is not self:
            raise RopeError("this SinkCache was made for another model, or before `restore`: make a new one")
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def ropewalk_call(
        self, hooks: DecoderHooks, extension: Extension, inputs: dict[str, Any], implementation: str
    ) -> DecoderCall:
        """Begin a call of the decoder."""
        if (hooks.identity, extension.cache_tag) != self.made_for:
            raise RopeError("this SinkCache was made for another model, or another extension: make a new one")
        if extension.tables != self.extension.tables:  # the model has been patched since
            self.extension = replace(self.extension, tables=extension.tables)
        return _SinkCall(self, self.extension, inputs, implementation)


def _outgrows(layer: Any, capacity: int) -> bool:
    """Whether a cache layer would hold more than `capacity` tokens."""
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(layer.sliding_window > capacity)
    if type(layer) not in (DynamicLayer, SinkLayer):
        raise RopeError(f"a SinkCache cannot stand in for this model's {type(layer).__name__}")
    return True


def _shared_cache_layer(config: Any, index: int, cached: int) -> int:
    """The layer whose keys a layer without a cache of its own reads: the last of its kind."""
    return max(earlier for earlier in range(cached) if config.layer_types[earlier] == config.layer_types[index])


def _ropes_for(decoder: Any, capacity: int) -> LayerRopes:
    """Fixed ropes that cover `capacity` positions: the model's own, or its extension's if it needs more."""
    changed = (hooks := DecoderHooks.of(decoder)) and hooks.change
    native = native_context(changed.stock_config if changed else as_mapping(decoder.config))
    choice = changed.choice if changed else None
    if isinstance(choice, Method):  # the sinks' rule replaces it, so more length must come from a scheme
        choice = "stepwise" if capacity > native.trained_length else None
    if changed and choice is not None:
        steps = native.steps(changed.settings.length, choice)
        reach, layers = next((step for step in steps if step.end >= capacity), steps[-1])
    else:
        layers = native.layers
        switches = [s.original_length for rope in layers if rope and isinstance(s := rope.scaling, LongRoPE)]
        reach = min([native.trained_length, *(switch for switch in switches if switch >= capacity)])
    if capacity > reach:
        raise RopeError(f"sinks + window is {capacity}, past this model's {reach} positions: choose a smaller window")
    if any(rope and rope.query_scaling for rope in layers) or getattr(decoder.config, "attn_temperature_tuning", False):
        raise RopeError(
            "this model scales its queries by their absolute position, which a SinkCache lets grow for ever"
        )
    return tuple(rope and rope.at_length(capacity) for rope in layers)


class _SinkCall(DecoderCall):
    """A call in which the layers of a `SinkCache` follow its rule, whatever their own window."""

    def __init__(self, cache: SinkCache, extension: Extension, inputs: dict[str, Any], implementation: str) -> None:
        super().__init__(extension, inputs, implementation)
        self.cache = cache
        self.work: list[SubBatch] = []

    def tag_cache(self, cache: Any) -> None:
        cache.ropewalk_tag = self.cache.made_for[1]

    def is_long(self, furthest: int) -> bool:
        return True

    def check_long(self) -> None:
        total, method = self.past + self.num_queries, self.cache.method
        if self.stored_positions is not None:
            raise RopeError("a SinkCache needs consecutive positions, which images and packed sequences do not have")
        if any(not isinstance(s.columns, range) or s.columns.stop != total for s in self.sequences):
            raise RopeError("a SinkCache needs padding on the left only: set the tokenizer's padding_side to 'left'")
        super().check_long()
        padding = [total] * self.rows
        for sequence in self.sequences:
            padding[sequence.row] = int(sequence.columns[0])
        layers = [layer for layer in self.cache.layers if isinstance(layer, SinkLayer)]
        known = layers[0].padding if layers and self.past else None
        if known is not None and known != [min(columns, self.past) for columns in padding]:
            raise RopeError("attention_mask does not have the padding that this SinkCache was filled with")
        for layer in layers:
            layer.padding = padding
        offset = max(self.past - method.unchanged_length, 0)
        self.work = sequences.sub_batches(self.sequences, self.past, offset, None, True, method.sinks)

    def check_mask(self, mask: Any) -> None:
        if not isinstance(mask, masks.LazyMask):
            raise RopeError("a SinkCache takes a 2-D attention_mask, and no prepared one")
        if not masks.is_causal(mask) and self.num_queries > 1:
            for _, _, _, tokens in self.sub_batches(mask):
                if (
                    tokens.visible is not None
                    and (tokens.visible[1] > range(tokens.keys - tokens.queries + 1, tokens.keys + 1)).any()
                ):
                    raise RopeError("a SinkCache needs causal attention, which the tokens of an image do not have")

    def sub_batches(self, mask: Any, layer: int | None = None) -> list[SubBatch]:
        return self.work if layer in self.layers else super().sub_batches(mask)
