"""Keeping a whole model's record through Trainer, which resumes from and uploads only the files that it knows."""

import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

from ropewalk.hooks.wrapping import wrap


def _train(train: Any, trainer: Any, /, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
    from ropewalk.writers.record import Record

    folder = resume_from_checkpoint
    if folder is True:
        folder = import_module("transformers.trainer_utils").get_last_checkpoint(trainer.args.output_dir)
    if not (folder and Path(folder).is_dir() and (record := Record.read(folder))):
        return train(trainer, resume_from_checkpoint, *args, **options)
    from ropewalk.hf.loading import apply_record

    def call_model_init(*args: Any, **options: Any) -> Any:
        apply_record(model := type(trainer).call_model_init(trainer, *args, **options), record)
        return model

    apply_record(trainer.model, record)
    trainer.call_model_init = call_model_init  # given a `model_init`, `train` builds its model anew
    try:
        return train(trainer, resume_from_checkpoint, *args, **options)
    finally:
        del trainer.call_model_init


def _push_checkpoint(push: Any, trainer: Any, checkpoint_folder: Any) -> Any:
    """Trainer copies a checkpoint's config and weights to its output folder, and uploads that."""
    from ropewalk.writers.record import FILE_NAME

    record = Path(checkpoint_folder, FILE_NAME)
    if record.is_file() and trainer.is_world_process_zero() and trainer.args.hub_strategy != "end":
        shutil.copyfile(record, Path(trainer.args.output_dir, FILE_NAME))
    return push(trainer, checkpoint_folder)


def install() -> None:
    """Call this once transformers has imported its Trainer."""
    trainer = import_module("transformers.trainer").Trainer
    wrap(trainer, "train", _train)
    if hasattr(trainer, "_push_from_checkpoint"):  # private, so a release may lack it
        wrap(trainer, "_push_from_checkpoint", _push_checkpoint)
