"""Making transformers' `save_pretrained` and `push_to_hub` write an extension's record, and its loader read it.

These patch classes and not instances. A config cannot hold a method of its own, as all its attributes are written out,
and a model that is no longer extended must still remove an old record.
"""

from functools import cache

from ropewalk.hooks.peft import save_model
from ropewalk.hooks.wrapping import wrap


def install() -> None:
    """Call this once `ropewalk.hf` is imported."""
    from transformers import PreTrainedConfig, PreTrainedModel

    from ropewalk.hf import saving

    wrap(PreTrainedConfig, "save_pretrained", saving.save_config)
    wrap(PreTrainedModel, "save_pretrained", save_model)
    wrap(PreTrainedModel, "push_to_hub", saving.push_model)


@cache
def extend_on_load() -> None:
    """Make transformers' own `from_pretrained` apply saved extensions, in a process that runs another program."""
    from transformers import PreTrainedModel

    from ropewalk.hf.loading import load_and_extend

    wrap(PreTrainedModel, "from_pretrained", load_and_extend)
