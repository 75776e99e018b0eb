"""Context extension, fused rotation and attention sinks for loaded transformers models."""

from ropewalk import extras

extras.require("hf", "torch", "transformers")

from ropewalk.hf.changes import extend, patch, restore  # noqa: E402
from ropewalk.hf.loading import from_pretrained  # noqa: E402
from ropewalk.hf.sinks import SinkCache  # noqa: E402

__all__ = ["SinkCache", "extend", "from_pretrained", "patch", "restore"]
