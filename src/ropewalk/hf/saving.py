"""Keeping an extended model's config true, or else keeping it from being saved."""

import copy
from functools import partial
from typing import Any, NoReturn

from transformers import PreTrainedModel

from ropewalk.errors import RopeError
from ropewalk.hf.edits import Edits
from ropewalk.hf.survey import Survey, tables_agree
from ropewalk.hf.tables import Stage
from ropewalk.writers.config import changed_keys


def describe(survey: Survey, stages: list[Stage], edits: Edits) -> None:
    """Write a static extension into the model's config, if stock transformers would load that to the same result."""
    model, decoder, _ = survey.parts
    try:
        changes = _config_changes(survey, stages)
    except RopeError as reason:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                edits.set(module, "save_pretrained", partial(_refuse, str(reason)))
        return
    edits.own_configs(model)
    for config in {id(c): c for c in (decoder.config, model.config.get_text_config(decoder=True))}.values():
        for key, value in changes.items():
            edits.set(config, config.attribute_map.get(key, key), copy.deepcopy(value))


def _config_changes(survey: Survey, stages: list[Stage]) -> dict[str, Any]:
    stage, *later = stages
    if later:
        raise RopeError('no stock config expresses a dynamic method, as it does a static one such as scaling="yarn"')
    assert stage.end is not None
    config = survey.parts.decoder.config
    changes = changed_keys(config.to_dict(), stage.layers, stage.end)
    try:
        rotary = type(survey.parts.rotary)(type(config).from_dict(copy.deepcopy(config.to_dict() | changes))).cpu()
        same = all(tables_agree(rotary, kind, rotation) for kind, rotation in stage.rotations.items())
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
