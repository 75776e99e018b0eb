"""`extend` and `restore`."""

from dataclasses import replace
from typing import Any

from ropewalk.attention.method import END, Method
from ropewalk.attention.nearfar import NearFar
from ropewalk.attention.stepwise import Stepwise
from ropewalk.errors import RopeError
from ropewalk.methods import Native
from ropewalk.mlx_lm import subclasses
from ropewalk.mlx_lm.calls import Attention, CallChecks
from ropewalk.mlx_lm.probe import ProbedLayer, probe_layers
from ropewalk.rope_parameters import MAXIMUM
from ropewalk.scaling import DynamicNTK, Scaling
from ropewalk.writers.config import native_context

Choice = str | Scaling | Method | None


def extend(model: Any, length: int, scaling: Choice = None) -> None:
    """`ropewalk.extend` for an mlx-lm model. Nothing changes until all is known to work."""
    if not all(hasattr(model, name) for name in ("args", "layers", "model_type")):
        raise RopeError(f"{type(model).__name__} is not a whole mlx-lm model: pass the one that mlx_lm.load returns")
    try:
        native = _native(model, scaling)
        layers = probe_layers(model, filter(None, native.layers), native.trained_length, length)
    except RopeError as error:
        raise RopeError(f"this mlx-lm {model.model_type} model cannot be extended: {error}") from error
    methods = zip(layers, _methods(native, layers, length, scaling), strict=True)
    changed = {layer: method for layer, method in methods if method.unchanged_length < length}

    modules = dict(model.named_modules())
    classes = [
        (modules[layer.name], subclasses.with_attention(modules[layer.name], Attention(method, layer.rope, length)))
        for layer, method in changed.items()
    ]
    unchanged_length = min((method.unchanged_length for method in changed.values()), default=END)
    method_caches = frozenset(layer.cache for layer in changed)
    checks = CallChecks(length, unchanged_length, method_caches, repr(list(dict.fromkeys(changed.values()))))
    classes.append((model, subclasses.with_wrapper(model, checks)))
    restore(model)
    for module, changed_class in classes:
        module.__class__ = changed_class


def restore(model: Any) -> None:
    """Give every module its own class back."""
    for module in model.modules():
        if (stock := subclasses.stock_class(module)) is not type(module):
            module.__class__ = stock


def _native(model: Any, scaling: Choice) -> Native:
    """The model as its config declares it, as far as mlx-lm has kept that."""
    args = getattr(getattr(model, "language_model", None), "args", model.args)
    config = {key: value for key, value in vars(args).items() if value is not None}
    config["model_type"] = config.get("model_type") or model.model_type
    if MAXIMUM not in config:
        config[MAXIMUM] = getattr(scaling, "trained_length", None) or getattr(scaling, "original_length", None)
        if config[MAXIMUM] is None:
            raise RopeError(
                f"mlx-lm has not kept its {MAXIMUM}, so give that yourself, "
                "as in scaling=NearFar(8192) or scaling=YaRN(4, 8192)"
            )
    native = native_context(config)
    if any(rope and isinstance(rope.scaling, DynamicNTK) for rope in native.layers):
        raise RopeError(
            "mlx-lm's dynamic NTK leaves keys of different frequencies in one cache. "
            'Load it with model_config={"rope_scaling": None}, which changes nothing within the trained length'
        )
    return native


def _methods(native: Native, layers: list[ProbedLayer], length: int, scaling: Choice) -> list[Method]:
    trained = native.trained_length
    if scaling is None or scaling == "nearfar":
        scaling = NearFar(trained)
    if isinstance(scaling, NearFar) and scaling.trained_length > trained:
        raise RopeError(f"{scaling!r} counts on more than the {trained} tokens that this model was trained to")
    if isinstance(scaling, Method):
        return [scaling] * len(layers)
    # A static scheme is a single step. So the cache holds the stock model's rotation under every method.
    measured = replace(native, layers=tuple(layer.rope for layer in layers), declared_length=trained, local=frozenset())
    steps = measured.steps(length, scaling)
    return [
        Stepwise.of(layer.rope, [(step.end, step.layers[index]) for step in steps], layer.normalised)
        for index, layer in enumerate(layers)
    ]
