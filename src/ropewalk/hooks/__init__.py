"""Hooks that keep PEFT and Trainer from dropping an extension. Importing this imports neither, nor PyTorch."""

from ropewalk.hooks import peft, trainer
from ropewalk.hooks.wrapping import after_import

after_import("peft", peft.install)
after_import("transformers.trainer", trainer.install)
