"""`ropewalk extend`: static YaRN for other engines."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ropewalk.cli.output import plain, replacing
from ropewalk.errors import RopeError
from ropewalk.scaling import YaRN


def extend(
    source: Annotated[str, typer.Argument(help="A config.json, its folder or a hub id.", show_default=False)],
    length: Annotated[int, typer.Option(help="The context length to reach, in tokens.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The config to write.", show_default=False)],
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
) -> None:
    """Write a config with static YaRN, and print the same for vLLM and llama.cpp."""
    from ropewalk.readers import sources
    from ropewalk.writers import config as rewrite

    if output.is_dir():
        raise RopeError(f"{output} is a folder: name the file to write, such as {output / 'config.json'}")
    if os.path.lexists(output) and not force:
        raise RopeError(f"{output} exists: choose another name, or pass --force to replace it")
    path = sources.locate(source)
    if sources.is_gguf(path):
        raise RopeError(f"{path} is a GGUF file: give the config.json that it was converted from")
    config = sources.as_mapping(sources.read_json(path))
    native = rewrite.native_context(config)
    trained = native.trained_length
    if length <= trained:
        raise RopeError(f"this model already reaches {trained} tokens: give a --length above that")
    (step,) = native.steps(length, "yarn")
    extended = rewrite.with_keys(config, rewrite.changed_keys(config, step.layers, length))
    overrides = rewrite.overrides(extended)
    with replacing(output) as scratch:
        scratch.write_text(json.dumps(extended, indent=2) + "\n", encoding="utf-8")

    scheme = next(new.scaling for new, old in zip(step.layers, native.layers, strict=True) if new and new != old)
    assert isinstance(scheme, YaRN)
    print(plain(f"Wrote {output}: static YaRN with factor {scheme.factor:g}, from {trained} to {length} tokens."))
    print("It also changes short prompts, which `ropewalk eval` measures. To use the original checkpoint instead:\n")
    print("vLLM:     ", shlex.join(["--hf-overrides", json.dumps(overrides), "--max-model-len", str(length)]))
    print("llama.cpp:", _llama_cpp_options(scheme, length))
    if not scheme.truncate:
        print("\nllama.cpp always rounds YaRN's ramp to whole pairs, which this model does not.")
    if scheme.amplitude is not None:
        print("\nThese llama.cpp options do not carry the config's own attention factor.")


def _llama_cpp_options(scheme: YaRN, length: int) -> str:
    options = f"--ctx-size {length} --rope-scaling yarn --rope-scale {scheme.factor:.9g}"
    options += f" --yarn-orig-ctx {scheme.original_length}"
    if (scheme.beta_fast, scheme.beta_slow) != (YaRN.beta_fast, YaRN.beta_slow):
        options += f" --yarn-beta-fast {scheme.beta_fast:g} --yarn-beta-slow {scheme.beta_slow:g}"
    return options
