"""transformers' continuous batching under a method. Each step packs the tokens of many requests into one row."""

from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from torch import Tensor

from ropewalk.attention import torch as attention
from ropewalk.attention.blocks import Tokens
from ropewalk.attention.method import PLAIN
from ropewalk.errors import RopeError
from ropewalk.hf.attention import implementation, route
from ropewalk.hf.caches import CACHE
from ropewalk.hf.calls import DecoderCall, require_supported
from ropewalk.hf.edits import WeakMethod
from ropewalk.hf.extension import Extension, LayerMethod, identity_rope
from ropewalk.hf.parts import locate
from ropewalk.hf.rotary import require_within

_managers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""A weak reference to the model of each manager that was made under its present extension."""


def init_manager(hooks: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`model.init_continuous_batching`, which `generate_batch` and `transformers serve` call."""
    extension, start = hooks.extension, type(model).init_continuous_batching
    if extension.length and extension.ropes_at(1) != extension.ropes_at(extension.length):
        raise RopeError(
            "LongRoPE's factors follow the longest sequence of a call, so requests cannot share one: "
            'use generate, or scaling="stepwise", which fixes them'
        )
    manager = _start_routed(hooks, model, start, args, kwargs) if hooks.routed else start(model, *args, **kwargs)
    _managers[manager] = ref(model)
    manager.add_request = WeakMethod(manager, "add_request", _add_request, extension.length)
    return manager


def invalidate_managers(model: Any) -> None:
    """Call this before a model changes: its managers' caches and masks would no longer fit it."""
    own = [manager for manager, owner in _managers.items() if owner() is model]
    if any(manager.is_running() for manager in own):
        raise RopeError("a model cannot be changed during continuous batching: stop its manager first")
    for manager in own:
        del _managers[manager]
    if hasattr(model, "destroy_cached_continuous_batching_manager"):
        model.destroy_cached_continuous_batching_manager()


def _start_routed(hooks: Any, model: Any, start: Any, args: Any, kwargs: Any) -> Any:
    """Build a manager for a model that uses ropewalk's attention.

    The manager refuses an attention name that it does not know, but only while it is built, so it sees "paged|eager".
    Under ropewalk's name it then builds no mask, and `PagedCall` needs none.
    """
    config = locate(model).decoder.config
    require_supported(implementation(config))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        raise RopeError("continuous batching does not know this model's chunked attention: use generate")
    with hooks.lock.exclusive():
        route(config)
        names = [(own, own._attn_implementation) for own in (model.config, config)]
        try:
            for own, _ in names:
                own._attn_implementation = {"": "paged|eager"}
            manager = start(model, *args, **kwargs)
        finally:
            for own, name in names:
                own._attn_implementation = {"": name}
    if any(manager.continuous_batching_config.cuda_graph_booleans):
        raise RopeError('this method reads lengths on the host: pass use_cuda_graph=False, or use scaling="yarn"')
    return manager


def _add_request(
    length: int | None, manager: Any, /, input_ids: Any, request_id: Any = None, max_new_tokens: Any = None,
    *args: Any, **options: Any,
) -> Any:  # fmt: skip
    """Keep each request within the length, since an error in a step would end all the others too."""
    if manager not in _managers:
        raise RopeError("the model's extension has changed since this manager was made: make a new one")
    require_within(len(input_ids), length)
    if length is not None:
        asked = manager.generation_config.max_new_tokens if max_new_tokens is None else max_new_tokens
        room = length - len(input_ids) + 1  # the last token is never fed back
        max_new_tokens = room if asked is None else min(asked, room)
    return type(manager).add_request(manager, input_ids, request_id, max_new_tokens, *args, **options)


class PagedCall(DecoderCall):
    """One step of continuous batching. A layer's keys are those of each request in turn, from the paged cache."""

    def __init__(
        self, extension: Extension, inputs: dict[str, Any], implementation: str, windows: dict[int, int | None]
    ) -> None:
        super().__init__(extension, {}, implementation)
        if inputs.get("block_table") is not None:
            raise RopeError("continuous batching was started before the model was extended: start it again")
        self.windows = windows
        self.queries = list(pairwise(inputs["cu_seq_lens_q"].tolist()))
        self._requests: dict[Any, list[tuple[slice, slice, Tokens]]] = {}

    def add_mask(self, mask: Any) -> None:
        mask.call = self

    def set_positions(self, rows: int, position_ids: Tensor) -> None:
        self.has_positions, self.positions = True, position_ids.reshape(-1, position_ids.shape[-1])[-1].tolist()
        require_within(max(self.positions) + 1, self.extension.length)
        self.long = self.is_long(max(self.positions))

    def handles(self, index: int, mask: Any) -> bool:
        return True

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
        index = module.layer_idx
        if CACHE != "cache":  # these releases leave the cache to the attention function
            k, v = options["cache"].update(k, v, index, options["read_index"], options["write_index"])
            k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        layer = self.layers.get(index) or LayerMethod(PLAIN, identity_rope(q.shape[3]), None)
        rule = layer.method, layer.rope, self._softmax(q, layer, options)
        out = q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        has_kernel = attention.can_decode(*rule[1:], q[:, :, :1], k, v)
        rows, spans = [], []
        for queries, keys, tokens in self.requests(self.windows[index], options["cu_seq_lens_k"]):
            in_order = tokens.positions is None or layer.method is PLAIN
            if has_kernel and in_order and tokens.queries == 1 and tokens.visible is None:
                rows.append(queries.start)
                spans.append((keys.start, keys.stop))
            else:
                arrays = q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries]
                attention.attend_sequence(*rule, tokens, *arrays)
        if rows:  # all requests that are decoding, as rows that share one array of keys
            k, v = (x.expand(len(rows), -1, -1, -1) for x in (k, v))
            out[:, :, rows] = attention.decode(*rule, spans, q[:, :, rows].transpose(0, 2), k, v).transpose(0, 2)
        return out.transpose(1, 2), None

    def requests(self, window: int | None, boundaries: Any) -> list[tuple[slice, slice, Tokens]]:
        """The queries, keys and tokens of each request, in the layers with this window."""
        if window not in self._requests:
            if isinstance(boundaries, dict):
                boundaries = boundaries["sliding_attention" if window else "full_attention"]
            self._requests[window] = [
                (slice(*queries), slice(*keys), _tokens(keys, queries, self.positions[queries[1] - 1] + 1, window))
                for queries, keys in zip(self.queries, pairwise(boundaries.tolist()), strict=True)
                if queries[1] > queries[0]  # a padded step has empty requests
            ]
        return self._requests[window]


def _tokens(keys: tuple[int, int], queries: tuple[int, int], total: int, window: int | None) -> Tokens:
    """A request of `total` tokens so far, of which a sliding cache holds only the last."""
    held, new = keys[1] - keys[0], queries[1] - queries[0]
    positions = None if held == total else np.arange(total - held, total)[None]
    if window is None or held <= window:
        return Tokens(held, new, positions)
    stops = np.arange(held - new, held) + 1
    return Tokens(held, new, positions, (np.maximum(stops - window, 0), stops))
