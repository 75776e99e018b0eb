"""Resuming a whole model's training. Trainer takes only the weights from a checkpoint."""

from importlib import import_module
from pathlib import Path
from typing import Any

from ropewalk.hooks.wrapping import wrap


def _train(train: Any, trainer: Any, /, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
    folder = resume_from_checkpoint
    if folder is True:
        folder = import_module("transformers.trainer_utils").get_last_checkpoint(trainer.args.output_dir)
    if folder and Path(folder).is_dir():
        from ropewalk.writers.record import Record

        if record := Record.read(folder):
            from ropewalk.hf.loading import apply_record

            apply_record(trainer.model, record)
    return train(trainer, resume_from_checkpoint, *args, **options)


def install() -> None:
    """Call this once transformers has imported its Trainer."""
    wrap(import_module("transformers.trainer").Trainer, "train", _train)
