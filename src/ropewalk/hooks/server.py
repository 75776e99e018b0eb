"""Making `transformers serve` load models with their extensions."""

from typing import Any

from transformers.cli.serving import model_manager

from ropewalk.hf.loading import saved_record
from ropewalk.hooks.transformers import extend_on_load
from ropewalk.rope_parameters import MAXIMUM

_StockLoader: Any = getattr(model_manager, "ModelLoader", object)


class ModelLoader(_StockLoader):  # type: ignore[misc]
    """Newer servers pickle their loader into a process for each model. Unpickling this one imports ropewalk there."""

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> Any:
        extend_on_load()
        return super().load_model_and_processor(*args, **kwargs)

    def load_config(self, model_id: str) -> Any:
        """What the server checks the length of requests against."""
        config, generation_config = super().load_config(model_id)
        repo, revision, gguf_file = model_manager.parse_model_id(model_id)  # type: ignore[attr-defined,unused-ignore]
        if not gguf_file and (record := saved_record(repo, {"revision": revision})):
            record.check(config.to_dict())
            setattr(config.get_text_config(), MAXIMUM, record.length)
        return config, generation_config


def install() -> None:
    """Call this before the server starts."""
    extend_on_load()
    if _StockLoader is not object:
        model_manager.ModelLoader = ModelLoader  # type: ignore[misc]
