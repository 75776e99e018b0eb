"""Keeping an extended model's config true, or else keeping it from being saved."""

import copy
from functools import partial
from typing import Any, NoReturn

from transformers import PreTrainedModel

from ropewalk.errors import RopeError
from ropewalk.hf.edits import Edits
from ropewalk.hf.extension import Extension
from ropewalk.hf.probe import Survey
from ropewalk.hf.rotary import rotations, tables_agree
from ropewalk.writers.config import LONGEST, changed_keys


def describe(wrapper: Any, survey: Survey, extension: Extension, edits: Edits) -> None:
    """Write the new length into the model's config, and a static scaling if transformers would load it the same."""
    model, decoder, _ = survey.parts
    assert extension.length is not None
    try:
        changes = _config_changes(survey, extension, extension.length)
    except RopeError as reason:
        changes = {LONGEST: max(extension.length, getattr(decoder.config, LONGEST))}
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                edits.set(module, "save_pretrained", partial(_refuse, str(reason)))
    for config in {id(c): c for c in (decoder.config, model.config.get_text_config(decoder=True))}.values():
        for key, value in changes.items():
            edits.set(config, config.attribute_map.get(key, key), copy.deepcopy(value))


def _config_changes(survey: Survey, extension: Extension, length: int) -> dict[str, Any]:
    if extension.layers:
        raise RopeError('no stock config expresses a dynamic method, as it does a static one such as scaling="yarn"')
    config = survey.parts.decoder.config
    if extension.ropes is None or extension.rotations is None:
        return {LONGEST: max(length, getattr(config, LONGEST))}
    changes = changed_keys(config.to_dict(), extension.ropes, length)
    try:
        rotary = type(survey.parts.rotary)(type(config).from_dict(copy.deepcopy(config.to_dict() | changes))).cpu()
        same = all(tables_agree(rotary, *pair) for pair in rotations(survey.tables, extension.ropes).items())
    except Exception as error:  # each config class validates in its own way
        raise RopeError(f"transformers would not load this scaling for this family ({error})") from error
    if not same:
        raise RopeError("transformers would load this scaling as another rotation in this family")
    return changes


def _refuse(reason: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RopeError(
        f"this extended model cannot be saved: {reason}. "
        "To keep its weights, call restore(model), save, and extend again after loading"
    )
