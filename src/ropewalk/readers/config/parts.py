"""Finding a named part of a config, and the model type that a config has or implies."""

from collections.abc import Mapping
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers.families import table
from ropewalk.readers.keys import file_entries, lowercase, show

TEXT_KEYS = (
    "text_config",
    "llm_config",
    "language_config",
    "thinker_config",
    "vlm_config",
    "decoder",
    "decoder_config",
)


def find_part(config: Mapping[str, Any], part: str | None) -> tuple[Mapping[str, Any], str, str]:
    """The dict, path and model type of `part`, which is a key with or without its "_config", at any depth."""
    path, name = "", type_of(config, "")
    if part == "text" and name in table().towers:
        raise RopeError(f"this {name} config describes no text model")
    if part in (None, "text") or (part == "vision" and name in table().towers):
        return config, path, name
    names = []
    while True:
        parts = {key: value for key, value in config.items() if isinstance(value, Mapping)}
        if key := next((key for key in (f"{part}_config", part) if key in parts), None):
            path = f"{path}{key}."
            return parts[key], path, type_of(parts[key], path, name)
        names += [str(key).removesuffix("_config") for key in parts if str(key).endswith("_config")]
        if (child := next((key for key in TEXT_KEYS if key in parts), None)) is None:
            raise RopeError(f"the config has no part {show(part)}: it has {show(names) if names else 'no parts'}")
        config, path = parts[child], f"{path}{child}."
        name = type_of(config, path) or name


def type_of(config: Mapping[str, Any], path: str, holder: str = "") -> str:
    """The model type in lower case, or "". `holder` is that of the config around a part."""
    entries = file_entries(config, path)
    entry = entries.get("model_type") or entries.get("_class_name")
    name = entry.checked(lowercase) if entry else ""
    if name in ("", "transformer") and {"dim", "n_layers", "n_heads"} <= entries.keys():
        return _params_type(entries) or name
    # Many towers carry the type of the whole model, or none. They must not get its text model's defaults.
    is_tower = path.endswith("vision_config.") or describes_images(config)
    borrowed = name in table().wrappers and not any(key in entries for key in (*TEXT_KEYS, "vision_config"))
    owner = name or holder
    tower = next((tower.name for tower in table().towers.values() if owner in tower.parent_types), None)
    if (borrowed or not name) and (is_tower or (tower and "patch_size" in entries)):
        return tower or (owner and f"{owner} vision")
    if borrowed and "num_mel_bins" in entries and "vocab_size" not in entries:
        return f"{name} audio"
    return name


def describes_images(config: Mapping[str, Any]) -> bool:
    """Whether the keys are those of a model that takes patches and no tokens."""
    patches = ("patch_size", "spatial_patch_size", "spatial_merge_size", "depth", "in_chans")
    return any(key in config for key in patches) and not any(key in config for key in (*TEXT_KEYS, "vocab_size"))


def _params_type(keys: Mapping[str, Any]) -> str | None:
    """Whose params.json this is. DeepSeek's has the same names, but keeps its scaling in its code."""
    if "inter_dim" in keys:
        return None
    if any(key in keys for key in ("multiple_of", "use_scaled_rope", "moe_args", "nope_layer_interval")):
        return "meta_params"
    mistral = ("hidden_dim", "yarn", "qk_rope_head_dim", "llama_4_scaling", "sliding_window", "moe")
    return "mistral_params" if any(key in keys for key in mistral) else None
