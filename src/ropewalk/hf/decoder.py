"""The hooks on a changed model: a wrapper of its decoder's `forward`, and a forward hook on its rotary module."""

import inspect
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ropewalk.hf import caches
from ropewalk.hf.attention import implementation, route
from ropewalk.hf.batching import PagedCall
from ropewalk.hf.caches import CACHE
from ropewalk.hf.calls import DecoderCall, current
from ropewalk.hf.edits import Edits, forward_name, instance_forward
from ropewalk.hf.extension import Extension
from ropewalk.hf.lock import ReadWriteLock
from ropewalk.hf.parts import Parts
from ropewalk.hf.rotary import (
    EXACT_RTOL,
    ROUNDED_RTOL,
    LayerType,
    TableBuilder,
    check_positions,
    require_within,
    rotary_arguments,
    stock_tables,
    table_builders,
    uncompiled,
)
from ropewalk.rope import Rope
from ropewalk.scaling import Custom, DynamicNTK

_ATTRIBUTE = "_ropewalk"


class DecoderHooks:
    """Installs the hooks, and holds the model's extension. While that is None, calls run as in the stock model."""

    def __init__(self, parts: Parts) -> None:
        decoder = parts.decoder
        self.lock = ReadWriteLock()
        self.extension: Extension | None = None
        self.routed = False
        """Whether attention goes through ropewalk's function."""
        self.change: Any = None
        """The `changes.AppliedChange` that made the extension."""
        self.identity = uuid.uuid4()
        """Copies of the model share it, and no other model does."""
        self.inner = instance_forward(decoder)
        self.names = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self._rounded: dict[Rope, tuple[Tensor | None, Rope | None]] = {}
        self._hook = parts.rotary.register_forward_hook(self._rotary_hook, with_kwargs=True)
        self._edits = Edits()
        self._edits.set_method(decoder, "forward", self.forward)
        self._edits.set(decoder, _ATTRIBUTE, self)

    @staticmethod
    def of(module: nn.Module) -> "DecoderHooks | None":
        """The hooks of a decoder, if it has any."""
        return vars(module).get(_ATTRIBUTE)

    def remove(self) -> None:
        """Uninstall. A call that is waiting for the lock then runs the stock `forward`."""
        self._hook.remove()
        self._edits.undo()

    def stock_clone(self, parts: Parts) -> Parts:
        """A clone of the model without these hooks. All other edits must have been undone."""
        clone = parts.clone()
        del vars(clone.decoder)[_ATTRIBUTE], clone.rotary._forward_hooks[self._hook.id]
        vars(clone.decoder).pop(name := forward_name(clone.decoder))
        if self.inner is not None or name != "forward":
            vars(clone.decoder)[name] = type(clone.decoder).forward.__get__(clone.decoder)
        return clone

    def forward(self, decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the decoder's own `forward`, checking the input before it and tagging the cache after it."""
        inputs = dict(zip(self.names, args, strict=False)) | kwargs
        cache = inputs.get(CACHE) if inputs.get(CACHE) is not None else inputs.get("past_key_values")
        run = self.inner or partial(type(decoder).forward, decoder)
        if "write_index" in kwargs:  # continuous batching
            whole = torch.compiler.is_compiling() and not self.routed
            return run(*args, **kwargs) if whole else self._run_paged(decoder, run, args, kwargs)
        if not hasattr(cache, "get_seq_length"):  # continuous batching passes a dummy to find the keys' shape
            cache = None
        if torch.compiler.is_compiling() and not self.routed:
            return self._run_static(run, args, kwargs, cache)
        return self._run_locked(decoder, run, args, kwargs, inputs | {CACHE: cache})

    @uncompiled('this method reads positions on the host: to compile a model whole, use scaling="yarn"')
    def _run_locked(self, decoder: Any, run: Any, args: Any, kwargs: Any, inputs: dict[str, Any]) -> Any:
        cache = inputs[CACHE]
        with self.lock.shared():
            extension = self.extension
            if extension is None or not self.routed:
                return self._run_static(run, args, kwargs, cache)
            route(decoder.config)
            # A cache may bring a method of its own, as a SinkCache does.
            make = partial(cache.ropewalk_call, self) if hasattr(cache, "ropewalk_call") else DecoderCall
            call = make(extension, inputs, implementation(decoder.config))
            if decoder.training:  # transformers' own property for this has changed its name
                call.checkpointed = any(
                    getattr(module, "gradient_checkpointing", False) for module in decoder.modules()
                )
            if cache is not None:
                caches.require_usable(cache, extension.cache_tag, call.past)
            if call.past and inputs.get("position_ids") is None and "position_ids" not in self.names[: len(args)]:
                kwargs["position_ids"] = _next_positions(call.past, inputs)  # not every family counts on from its cache
            outer, current.call = current.call, call
            try:
                output = run(*args, **kwargs)
            except BaseException:
                if cache is not None and not call.refused:
                    caches.roll_back(cache, call.past)
                raise
            finally:
                current.call = outer
                call.finish()
            if (cache := caches.cache_in(output) if cache is None else cache) is not None:
                call.tag_cache(cache)
            return output

    @uncompiled("continuous batching under this method reads the lengths of its requests on the host")
    def _run_paged(self, decoder: Any, run: Any, args: Any, kwargs: Any) -> Any:
        """A step of continuous batching."""
        with self.lock.shared():
            if self.extension is None or not self.routed:
                return run(*args, **kwargs)
            route(decoder.config)
            call = PagedCall(self.extension, kwargs, implementation(decoder.config), self.change.windows)
            outer, current.call = current.call, call
            try:
                return run(*args, **kwargs)
            finally:
                current.call = outer

    def _run_static(self, run: Any, args: Any, kwargs: Any, cache: Any) -> Any:
        """A call in which only cos and sin differ from the stock model's. It compiles with `fullgraph=True`."""
        extension = self.extension
        if extension is None:
            return run(*args, **kwargs)
        if cache is not None and caches.tag_of(cache) != extension.cache_tag:
            past = cache.get_seq_length()
            if isinstance(past, Tensor) and torch.compiler.is_compiling():
                assert past == 0, "this cache was not filled under the model's present extension"
            else:
                caches.require_usable(cache, extension.cache_tag, int(past))
        if cache is not None and extension.length and not torch.compiler.is_compiling():
            _refuse_overrun(cache.get_seq_length(), kwargs.get("position_ids"), extension.length)
        output = caches.run_or_roll_back(partial(run, *args, **kwargs), cache)
        if (cache := caches.cache_in(output) if cache is None else cache) is not None:
            cache.ropewalk_tag = extension.cache_tag
        return output

    def _rotary_hook(self, module: Any, args: Any, kwargs: Any, stock: Any) -> Any:
        """The rotary module's hook: note the positions, and replace the tables if they are to differ."""
        x, positions, layer_type = rotary_arguments(*args, **kwargs)
        extension, call = self.extension, current.call if self.routed else None
        if extension is None:
            return None
        if call is not None:
            extension = call.extension
            if not call.has_positions:
                with call.checking():
                    self._set_positions(call, module, len(x), positions)
        elif extension.length is not None:
            positions = check_positions(positions, extension.length)
        if extension.ropes is None:
            return None
        if layer_type not in extension.tables:  # no layer uses it
            return stock_tables(module, x, positions, layer_type)
        found = extension.table_builders or _at_length(extension, module, x, positions, layer_type)
        return found[layer_type](x, positions)

    def _set_positions(self, call: DecoderCall, module: Any, rows: int, positions: Tensor) -> None:
        extension = call.extension
        if extension.ropes is not None and extension.table_builders is None:
            call.ropes = extension.ropes_at(int(positions.max()) + 1)
        call.set_positions(rows, positions)
        if call.long and extension.ropes is None:
            known: dict[Any, Rope] = {}
            for index, layer in call.layers.items():
                if id(layer.rope) not in known:
                    known[id(layer.rope)] = self._with_module_frequencies(layer.rope, module, layer.layer_type)
                if known[id(layer.rope)] is not layer.rope:
                    call.layers[index] = layer._replace(rope=known[id(layer.rope)])

    def _with_module_frequencies(self, rope: Rope, module: Any, layer_type: LayerType) -> Rope:
        """`rope` with the frequencies in the rotary module's buffer, which `model.to(bfloat16)` rounds."""
        buffer = getattr(module, f"{layer_type}_inv_freq" if layer_type else "inv_freq", None)
        seen = self._rounded.get(rope)
        if seen is None or seen[0] is not buffer:
            found, exact = np.array([] if buffer is None else buffer.tolist()), rope.inv_freq
            differs = found.shape == exact.shape and not np.allclose(found, exact, rtol=EXACT_RTOL, atol=0)
            rounded = differs and np.allclose(found, exact, rtol=ROUNDED_RTOL, atol=1e-7)
            actual = replace(rope, scaling=Custom(found.tolist(), rope.amplitude)) if rounded else None
            seen = self._rounded[rope] = buffer, actual
        return seen[1] or rope


def _refuse_overrun(past: int | Tensor, positions: Tensor | None, length: int) -> None:
    """Raise for a generation that runs past the length, before an accelerator's own check can end the process."""
    if isinstance(past, int) and past + (1 if positions is None else positions.shape[-1]) > length:
        require_within(past + 1 if positions is None else int(positions.max()) + 1, length)


def _next_positions(past: int, inputs: dict[str, Any]) -> Tensor | None:
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    return None if tokens is None else torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]


@uncompiled("this rotation depends on the length, which is read from the positions")
def _at_length(
    extension: Extension, module: Any, x: Tensor, positions: Tensor, layer_type: LayerType
) -> dict[LayerType, TableBuilder]:
    length = int(positions.max()) + 1
    rope = (extension.ropes or ())[extension.tables[layer_type].layer]
    if extension.length is None and rope and isinstance(rope.scaling, DynamicNTK):
        # transformers keeps the largest base so far, until a call is shorter than the trained length.
        stock_tables(module, x, positions.amax(dim=-1, keepdim=True), layer_type)
        length = int(getattr(module, f"{layer_type}_max_seq_len_cached", module.max_seq_len_cached))
    return table_builders(extension.tables, extension.ropes_at(length))


def model_forward(inner: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The whole model's `forward`. It rolls the cache back if the head fails, as by running out of memory."""
    run = partial(inner or partial(type(model).forward, model), *args, **kwargs)
    return caches.run_or_roll_back(run, kwargs.get(CACHE) if CACHE in kwargs else kwargs.get("past_key_values"))


def rotary_forward(always: bool, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The rotary module's `forward`. It is skipped if the hook replaces its result, which saves work and state."""
    if always or (current.call is not None and current.call.extension.ropes is not None):
        return None
    return type(module).forward(module, *args, **kwargs)
