"""Hugging Face's trainers, with differential privacy. See docs/trainers.md."""

import functools
import importlib
from typing import Any

from .settings import LIBRARIES, TESTED


@functools.cache
def private(trainer: type) -> Any:
    """A subclass of `trainer` that also takes `privacy=Privacy(...)`, and has a `privacy_engine`.

    `trainer` is transformers' Trainer or Seq2SeqTrainer, TRL's SFTTrainer or DPOTrainer, or a
    subclass of your own. Each step uses one Poisson-sampled batch, whose expected size is the
    per-device batch size times the accumulation steps and the ranks. The numbers of rows and units,
    and the evaluation data, count as public.

    Args:
        trainer: The class.

    Returns:
        The subclass.

    Raises:
        TypeError: if it is no such trainer.
        ImportError: if the library lacks a method that this relies on.
    """
    names = {(kind.__module__.split(".")[0], kind.__name__): kind for kind in trainer.__mro__}
    if ("transformers", "Trainer") not in names:
        raise TypeError(f"private takes a subclass of transformers.Trainer, not {trainer!r}")
    from .losses import RecordMeans
    from .trainer import HOOKS, PrivateTrainer

    if issubclass(trainer, PrivateTrainer):
        return trainer
    library, name = next(key for key in names if key[0] in LIBRARIES)
    base = names[library, name]
    if library == "trl" and name not in ("SFTTrainer", "DPOTrainer"):
        raise TypeError(f"of TRL's trainers, private takes SFTTrainer and DPOTrainer, not {name}")
    if library == "trl":
        losses = getattr(importlib.import_module(".trl", __name__), name)
    else:
        losses = type(name, (RecordMeans, base), {"__module__": __name__})
    # Our losses come just before the library's class in the MRO, so a user's compute_loss wins.
    bases = (PrivateTrainer, losses) if trainer is base else (PrivateTrainer, trainer, losses)
    hooks = HOOKS + losses.HOOKS
    if missing := [hook for hook in hooks if not hasattr(base, hook)]:
        raise ImportError(f"this {name} has no {missing[0]}, which privacy relies on: use {TESTED}")
    return type(f"Private{trainer.__name__}", bases, {"__module__": __name__})
