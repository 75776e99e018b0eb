"""`ropewalk extend`: an extended folder, config or GGUF file, and the options that do the same in other engines."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ropewalk.cli.output import plain
from ropewalk.errors import RopeError
from ropewalk.methods import METHODS
from ropewalk.scaling import DynamicYaRN

if TYPE_CHECKING:
    from ropewalk.writers.static import Options

_IGNORE_THE_CONFIG = ("chatglm", "qwen")
"""Model types whose own code, which is all that transformers has for them, never reads `rope_scaling`."""
_STATIC_ONLY = "vLLM and llama.cpp get static scaling only"


@dataclass(frozen=True)
class Request:
    """The command's options."""

    length: int
    method: str
    betas: Mapping[str, float]
    output: Path | None
    suffix: str
    """The output's, in lower case; "/" if it is plainly a folder."""
    force: bool

    def describe(self, trained: int) -> str:
        """The extension in words. Raises `RopeError` if there is nothing to extend."""
        if self.length <= trained:
            raise RopeError(f"this model already reaches {trained} tokens: give a --length above that")
        return f"{self.method}, from {trained} to {self.length} tokens ({self.length / trained:.4g}x)"


def extend(
    source: Annotated[
        str, typer.Argument(help="A model's folder, a hub id, a config.json or a GGUF file.", show_default=False)
    ],
    length: Annotated[
        str, typer.Option(metavar="TOKENS", help="The context length to reach: 32768 or 32k.", show_default=False)
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="The folder, .json or .gguf to write. Without it, none."),
    ] = None,
    method: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(METHODS)}.")] = "yarn",
    beta_fast: Annotated[
        float | None, typer.Option(help="YaRN keeps the pairs that turn more often than this in the trained length.")
    ] = None,
    beta_slow: Annotated[
        float | None, typer.Option(help="YaRN interpolates the pairs that turn less often than this.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Write a model with a longer context, and print the same for vLLM and llama.cpp, which get static scaling only."""
    from ropewalk.readers import sources
    from ropewalk.writers.config import loadable
    from ropewalk.writers.static import STATIC_METHODS

    if method not in METHODS:
        raise RopeError(f"unknown method {method!r}: choose one of {', '.join(METHODS)}")
    betas = {name: beta for name, beta in (("beta_fast", beta_fast), ("beta_slow", beta_slow)) if beta is not None}
    if betas and method not in ("yarn", "stepwise"):
        raise RopeError(f"--beta-fast and --beta-slow belong to yarn and stepwise, not to {method}")
    request = Request(parse_length(length), method, betas, *_destination(output), force)

    path = sources.locate(source)
    is_gguf, on_hub = sources.is_gguf(path), not os.path.exists(os.path.expanduser(source))
    if method not in STATIC_METHODS and (is_gguf or request.suffix == ".json"):
        raise RopeError(
            f"{'a GGUF file' if is_gguf else 'a config alone'} holds static scaling only, and {method} is not static: "
            f"use --method yarn, or go from the transformers checkpoint to a folder"
        )
    if is_gguf:
        _extend_gguf(path, request)
    elif request.suffix == ".gguf":
        raise RopeError(f"{source} is not a GGUF file: convert it with llama.cpp first, and then extend that file")
    else:
        config = loadable(sources.as_mapping(sources.read_json(path)))
        (_extend_config if method in STATIC_METHODS else _record)(path, config, on_hub, request)


def parse_length(text: str) -> int:
    """A count of tokens, in which k is 1024 and m is 1024 k.

    >>> parse_length("32k"), parse_length("1.5K"), parse_length("8_192")
    (32768, 1536, 8192)
    """
    if match := re.fullmatch(r"\+?(\d{1,30}(?:\.\d{1,9})?)([km]?)", text.strip().lower().replace("_", "")):
        tokens = Fraction(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]]
        if tokens.denominator == 1:
            return int(tokens)
    raise RopeError(f"--length must be a whole number of tokens, such as 32768 or 32k, got {text[:40]!r}")


def _destination(output: str | None) -> tuple[Path | None, str]:
    if output is None:
        return None, ""
    if not output:
        raise RopeError("--output is empty: name a folder, a .json or a .gguf file")
    path = Path(os.path.expanduser(output))
    return path, "/" if output.endswith(("/", os.sep)) or path.is_dir() else path.suffix.lower()


def _extend_gguf(path: Path, request: Request) -> None:
    from ropewalk.writers import llama_cpp
    from ropewalk.writers.gguf import GGUFModel

    if request.output and request.suffix not in (".gguf", "/"):
        raise RopeError(f"a GGUF file is extended into another: end {request.output} in .gguf, or name a folder")
    model = GGUFModel(path)
    summary = request.describe(model.native.trained_length)
    extension = model.extend(request.length, request.method, request.betas)
    written = None
    if request.output:
        target = request.output / f"{path.stem}.gguf" if request.suffix == "/" else request.output
        written, *others = model.write(extension, target, request.force)
        summary += f", in {len(others) + 1} parts" if others else ""
    _report(written, f"static {summary}")
    if written and (remaining := llama_cpp.remaining_options(extension).arguments):
        print(f"llama.cpp ignores the betas in most files, so start it with {shlex.join(remaining)}")
    _print_options({"llama.cpp": llama_cpp.options(extension, [model.architecture])})


def _extend_config(path: Path, config: Mapping[str, Any], on_hub: bool, request: Request) -> None:
    from ropewalk.readers import read
    from ropewalk.writers import files, folder, llama_cpp, vllm
    from ropewalk.writers.config import changed_keys, native_context, sliding_layers, text_model, with_keys
    from ropewalk.writers.static import StaticExtension

    native, model = native_context(config), text_model(config)
    summary = request.describe(native.trained_length)
    extension = StaticExtension.of(native, sliding_layers(read(config)), request.length, request.method, request.betas)
    extended = with_keys(config, changed_keys(config, extension.after, request.length))
    model_types = (model.model_type, str(config.get("model_type")))
    architectures = dict.fromkeys(filter(None, map(llama_cpp.ARCHITECTURE.get, model_types)))
    engines = {"vLLM": vllm.options(extended, extension), "llama.cpp": llama_cpp.options(extension, [*architectures])}

    if request.output and model.model_type in _IGNORE_THE_CONFIG:
        raise RopeError(f"the code of {model.model_type} models ignores rope_scaling: extend a GGUF file of it instead")
    if request.output and request.suffix == ".json":
        files.refuse_existing(() if request.force else [request.output])
        with files.replacing(request.output) as scratch:
            folder.write_json(scratch, extended)
        _report(request.output, f"static {summary}")
    else:
        _write_folder(path, on_hub, extended, native.trained_length, request, f"static {summary}")
    if not model.in_transformers:
        print("Whether the code that comes with this checkpoint knows this scaling is not checked.")
    _print_options(engines)


def _record(path: Path, config: Mapping[str, Any], on_hub: bool, request: Request) -> None:
    from ropewalk.writers.config import native_context
    from ropewalk.writers.record import FILE_NAME, Record

    trained = native_context(config).trained_length
    summary = request.describe(trained)
    betas: Mapping[str, Any] = request.betas
    record = Record.of(config, request.length, DynamicYaRN(trained, **betas) if betas else request.method)
    _write_folder(path, on_hub, record, trained, request, summary)
    print(f"The folder's {FILE_NAME} holds the method, and ropewalk.from_pretrained applies it.")
    print(f"To any other loader it is the unextended model, which reaches {trained} tokens.")
    print(f"{_STATIC_ONLY}: for those, use --method yarn.")


def _write_folder(path: Path, on_hub: bool, extension: Any, trained: int, request: Request, what: str) -> None:
    from ropewalk.writers import folder

    complete = True
    if request.output:
        folder.check_destination(request.output, request.force)
        if on_hub:
            folder.download(path)
        complete = folder.write(path, request.output, extension, trained, request.length)
    _report(request.output, what)
    if not complete:
        print("The source has no weights, so neither they nor a tokenizer were added.")


def _report(written: Path | None, what: str) -> None:
    print(plain(f"Wrote {written}: {what}." if written else f"With -o, this would write {what}."))


def _print_options(engines: Mapping[str, "Options"]) -> None:
    print(f"{_STATIC_ONLY}. It also changes short prompts, which `ropewalk eval` measures.")
    for engine, options in engines.items():
        for remark in options.remarks:
            print(plain(remark if options.arguments else f"There are no options for {engine}: {remark}"))
    if lines := {engine: options.arguments for engine, options in engines.items() if options.arguments}:
        print("To get the same from the original checkpoint:\n")
    for engine, arguments in lines.items():
        print(f"{engine + ':':<10}", plain(shlex.join(arguments)))
