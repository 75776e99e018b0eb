"""ropewalk's entries in transformers' registries of attention and mask functions.

To route a config is to set its attention implementation to "ropewalk+sdpa" or the like. A call that no method acts on
is passed on to the function named after the plus, with the mask that this function expects.
"""

import copy
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ropewalk.errors import RopeError
from ropewalk.hf.calls import current
from ropewalk.hf.masks import LazyMask
from ropewalk.hf.parts import globals_named
from ropewalk.hf.rotary import uncompiled

PREFIX = "ropewalk+"
_REASON = 'this method reads positions on the host: to compile a model whole, use scaling="yarn"'


def implementation(config: Any) -> str:
    """The name of the model's own attention function."""
    return str(config._attn_implementation or "eager").removeprefix(PREFIX)


def register(own: str) -> None:
    """Register ropewalk's attention and mask functions under the routed name of `own`."""
    if PREFIX + own not in ALL_ATTENTION_FUNCTIONS:
        AttentionMaskInterface.register(PREFIX + own, partial(_mask, own))
        AttentionInterface.register(PREFIX + own, partial(_attention, own))


def route(config: Any) -> None:
    """Make a config use ropewalk's attention. Called for each pass, as `set_attn_implementation` may have undone it."""
    register(own := implementation(config))
    if config._attn_implementation != PREFIX + own:
        config._attn_implementation = PREFIX + own


def unroute(config: Any) -> None:
    """Undo `route`."""
    if str(config._attn_implementation).startswith(PREFIX):
        config._attn_implementation = implementation(config)


@uncompiled(_REASON)
def _mask(own: str, /, **arguments: Any) -> LazyMask:
    if isinstance(prepared := arguments.get("attention_mask"), LazyMask):
        return prepared
    mask = LazyMask(own, arguments)
    if current.call is not None:
        current.call.add_mask(mask)
    return mask


@uncompiled(_REASON)
def _attention(
    own: str, module: Any, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> Any:
    call = attention_mask.call if isinstance(attention_mask, LazyMask) else current.call
    if call is None and isinstance(attention_mask, LazyMask):
        raise RopeError(
            "this model has an extended model's config but not its extension, or its layers were run without their "
            "decoder: build it from the config that `restore` gives back, and extend it"
        )
    if call is not None and call.handles(module.layer_idx, attention_mask):
        return call.attend(module, query, key, value, attention_mask, options)
    return stock_attention(own, module, query, key, value, attention_mask, options)


def stock_attention(own: str, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Any:
    """Run the model's own attention function."""
    function = ALL_ATTENTION_FUNCTIONS.get(own) or next(iter(globals_named(type(module), "eager").values()))
    if "flash" in own:  # it finds its library by the name in the config
        module = copy.copy(module)
        module.config = copy.copy(module.config)
        unroute(module.config)
    return function(module, q, k, v, mask.stock if isinstance(mask, LazyMask) else mask, **options)


# A model that is unpickled has its routed name already, and transformers makes no mask at all for an unknown one.
for _own in list(ALL_MASK_ATTENTION_FUNCTIONS):
    register(_own)
