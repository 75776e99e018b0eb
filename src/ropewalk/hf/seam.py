"""Where ropewalk meets a model: around its decoder's `forward`, and in a hook on its rotary module."""

import inspect
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ropewalk.errors import RopeError
from ropewalk.hf import caches
from ropewalk.hf.attention import implementation, route
from ropewalk.hf.batching import PagedCall
from ropewalk.hf.caches import CACHE
from ropewalk.hf.calls import Call, current
from ropewalk.hf.edits import Edits, forward_name, own_forward
from ropewalk.hf.extension import Extension
from ropewalk.hf.parts import Parts
from ropewalk.hf.rotary import (
    EXACT,
    Kind,
    Rotation,
    require_within,
    rotary_arguments,
    rotations,
    stock_tables,
    uncompiled,
    within,
)
from ropewalk.rope import Rope
from ropewalk.scaling import Custom, DynamicNTK

_ATTRIBUTE = "_ropewalk"


class Gate:
    """Any number of calls at once, or one change."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._callers: list[int] = []
        self._closed = False
        self._changing = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, ()

    @contextmanager
    def call(self) -> Iterator[None]:
        caller = threading.get_ident()
        with self._condition:
            self._condition.wait_for(lambda: not self._closed or caller in self._callers)
            self._callers.append(caller)
        try:
            yield
        finally:
            with self._condition:
                self._callers.remove(caller)
                self._condition.notify_all()

    @contextmanager
    def change(self) -> Iterator[None]:
        """Hold new calls and changes back, and wait for those that are running."""
        if threading.get_ident() in self._callers:
            raise RopeError("a model cannot be changed from inside its own forward pass")
        with self._changing:
            try:
                with self._condition:
                    self._closed = True
                    self._condition.wait_for(lambda: not self._callers)
                yield
            finally:
                with self._condition:
                    self._closed = False
                    self._condition.notify_all()


class Seam:
    """What a changed model carries. Without an `extension` it lets every call through as it is."""

    def __init__(self, parts: Parts) -> None:
        decoder = parts.decoder
        self.gate = Gate()
        self.extension: Extension | None = None
        self.routed = False
        """Whether attention goes through ropewalk's function."""
        self.change: Any = None
        """The `changes.Change` that made the extension."""
        self.identity = uuid.uuid4()
        """Copies of the model share it, and no other model does."""
        self.inner = own_forward(decoder)
        self.names = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self._rounded: dict[Rope, tuple[Tensor | None, Rope | None]] = {}
        self._hook = parts.rotary.register_forward_hook(self.tables, with_kwargs=True)
        self._edits = Edits()
        self._edits.set_method(decoder, "forward", self.forward)
        self._edits.set(decoder, _ATTRIBUTE, self)

    @staticmethod
    def on(module: nn.Module) -> "Seam | None":
        """The seam of a decoder, if it has one."""
        return vars(module).get(_ATTRIBUTE)

    def remove(self) -> None:
        """Leave the model. A call that is waiting at the gate then runs the stock `forward`."""
        self._hook.remove()
        self._edits.undo()

    def stock_twin(self, parts: Parts) -> Parts:
        """A twin of the model without this seam, for a time when nothing else is changed."""
        twin = parts.twin()
        del vars(twin.decoder)[_ATTRIBUTE], twin.rotary._forward_hooks[self._hook.id]
        vars(twin.decoder).pop(name := forward_name(twin.decoder))
        if self.inner is not None or name != "forward":
            vars(twin.decoder)[name] = type(twin.decoder).forward.__get__(twin.decoder)
        return twin

    def forward(self, decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The decoder's own `forward`, once, with checks before it and the cache's stamp after."""
        inputs = dict(zip(self.names, args, strict=False)) | kwargs
        cache = inputs.get(CACHE) if inputs.get(CACHE) is not None else inputs.get("past_key_values")
        run = self.inner or partial(type(decoder).forward, decoder)
        if "write_index" in kwargs:
            whole = torch.compiler.is_compiling() and not self.routed
            return run(*args, **kwargs) if whole else self._run_paged(decoder, run, args, kwargs)
        if not hasattr(cache, "get_seq_length"):  # continuous batching measures the keys with a stand-in
            cache = None
        if torch.compiler.is_compiling() and not self.routed:
            return self._run_static(run, args, kwargs, cache)
        return self._run_guarded(decoder, run, args, kwargs, inputs | {CACHE: cache})

    @uncompiled('this method reads positions on the host: to compile a model whole, use scaling="yarn"')
    def _run_guarded(self, decoder: Any, run: Any, args: Any, kwargs: Any, inputs: dict[str, Any]) -> Any:
        cache = inputs[CACHE]
        with self.gate.call():
            extension = self.extension
            if extension is None or not self.routed:
                return self._run_static(run, args, kwargs, cache)
            route(decoder.config)
            # A cache may bring a method of its own, as a SinkCache does.
            make = partial(cache.ropewalk_call, self) if hasattr(cache, "ropewalk_call") else Call
            call = make(extension, inputs, implementation(decoder.config))
            if decoder.training:  # transformers' own property for this has changed its name
                call.checkpointed = any(
                    getattr(module, "gradient_checkpointing", False) for module in decoder.modules()
                )
            if cache is not None:
                caches.require_usable(cache, extension.stamp, call.past)
            if call.past and inputs.get("position_ids") is None and "position_ids" not in self.names[: len(args)]:
                kwargs["position_ids"] = _following(call.past, inputs)  # not every family counts on from its cache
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
                call.stamp(cache)
            return output

    @uncompiled("continuous batching under this method reads the lengths of its requests on the host")
    def _run_paged(self, decoder: Any, run: Any, args: Any, kwargs: Any) -> Any:
        """A step of continuous batching."""
        with self.gate.call():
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
        """A call in which only the tables differ. It compiles whole."""
        extension = self.extension
        if extension is None:
            return run(*args, **kwargs)
        if cache is not None and caches.stamp_of(cache) != extension.stamp:
            past = cache.get_seq_length()
            if isinstance(past, Tensor) and torch.compiler.is_compiling():
                assert past == 0, "this cache was not filled under the model's present extension"
            else:
                caches.require_usable(cache, extension.stamp, int(past))
        if cache is not None and extension.length and not torch.compiler.is_compiling():
            _refuse_overrun(cache.get_seq_length(), kwargs.get("position_ids"), extension.length)
        output = caches.run_or_roll_back(partial(run, *args, **kwargs), cache)
        if (cache := caches.cache_in(output) if cache is None else cache) is not None:
            cache.ropewalk_stamp = extension.stamp
        return output

    def tables(self, module: Any, args: Any, kwargs: Any, stock: Any) -> Any:
        """The rotary module's hook: note the positions, and replace the tables if they are to differ."""
        x, positions, kind = rotary_arguments(*args, **kwargs)
        extension, call = self.extension, current.call if self.routed else None
        if extension is None:
            return None
        if call is not None:
            extension = call.extension
            if not call.placed:
                with call.checking():
                    self._place(call, module, len(x), positions)
        elif extension.length is not None:
            positions = within(positions, extension.length)
        if extension.ropes is None:
            return None
        if kind not in extension.tables:  # no layer uses it
            return stock_tables(module, x, positions, kind)
        found = extension.rotations or _at_length(extension, module, x, positions, kind)
        return found[kind](x, positions)

    def _place(self, call: Call, module: Any, rows: int, positions: Tensor) -> None:
        extension = call.extension
        if extension.ropes is not None and extension.rotations is None:
            call.ropes = extension.ropes_at(int(positions.max()) + 1)
        call.place(rows, positions)
        if call.long and extension.ropes is None:
            known: dict[Any, Rope] = {}
            for index, layer in call.layers.items():
                if id(layer.rope) not in known:
                    known[id(layer.rope)] = self._as_run(layer.rope, module, layer.kind)
                if known[id(layer.rope)] is not layer.rope:
                    call.layers[index] = layer._replace(rope=known[id(layer.rope)])

    def _as_run(self, rope: Rope, module: Any, kind: Kind) -> Rope:
        """`rope` with the frequencies that the module really has. `model.to(bfloat16)` rounds them, for good."""
        buffer = getattr(module, f"{kind}_inv_freq" if kind else "inv_freq", None)
        seen = self._rounded.get(rope)
        if seen is None or seen[0] is not buffer:
            found, exact = np.array([] if buffer is None else buffer.tolist()), rope.inv_freq
            differs = found.shape == exact.shape and not np.allclose(found, exact, rtol=EXACT, atol=0)
            rounded = differs and np.allclose(found, exact, rtol=0.01, atol=1e-7)
            as_run = replace(rope, scaling=Custom(found.tolist(), rope.amplitude)) if rounded else None
            seen = self._rounded[rope] = buffer, as_run
        return seen[1] or rope


def _refuse_overrun(past: int | Tensor, positions: Tensor | None, length: int) -> None:
    """Raise for a generation that runs past the length, before an accelerator's own check can end the process."""
    if isinstance(past, int) and past + (1 if positions is None else positions.shape[-1]) > length:
        require_within(past + 1 if positions is None else int(positions.max()) + 1, length)


def _following(past: int, inputs: dict[str, Any]) -> Tensor | None:
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    return None if tokens is None else torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]


@uncompiled("this rotation depends on the length, which is read from the positions")
def _at_length(extension: Extension, module: Any, x: Tensor, positions: Tensor, kind: Kind) -> dict[Kind, Rotation]:
    length = int(positions.max()) + 1
    rope = (extension.ropes or ())[extension.tables[kind].layer]
    if extension.length is None and rope and isinstance(rope.scaling, DynamicNTK):
        # transformers keeps the largest base so far, until a call is shorter than the trained length.
        stock_tables(module, x, positions.amax(dim=-1, keepdim=True), kind)
        length = int(getattr(module, f"{kind}_max_seq_len_cached", module.max_seq_len_cached))
    return rotations(extension.tables, extension.ropes_at(length))


def whole_forward(inner: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a model around its decoder. Its head is where a long input is likeliest to run out of memory."""
    run = partial(inner or partial(type(model).forward, model), *args, **kwargs)
    return caches.run_or_roll_back(run, kwargs.get(CACHE) if CACHE in kwargs else kwargs.get("past_key_values"))


def skip_tables(always: bool, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a rotary module, which does no work, and changes no state, if the hook replaces its result."""
    if always or (current.call is not None and current.call.extension.ropes is not None):
        return None
    return type(module).forward(module, *args, **kwargs)
