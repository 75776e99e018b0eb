"""Context extension for loaded mlx-lm models."""

from ropewalk import extras

extras.require("mlx-lm", "mlx", "mlx_lm")

from ropewalk.mlx_lm.changes import extend, restore  # noqa: E402

__all__ = ["extend", "restore"]
