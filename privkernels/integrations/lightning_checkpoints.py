"""What a Lightning checkpoint holds: what was spent, and no training data."""

import functools
from collections.abc import Callable, Sized
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core import saving
from torch.utils.data import DataLoader

from ..dp import PrivacyError
from ..dp.spending import modules
from ..dp.trees import map_leaves

CALLBACK = "PrivacyCallback"  # under which a checkpoint has its state


def refuse_data_in_hyperparameters(trainer: Trainer, training_rows: Callable[[], int]) -> None:
    """Lightning writes them into every checkpoint and log. Data is known by its length. A module's
    much longer table is taken for public, as pretrained embeddings are."""
    for owner in filter(None, (trainer.lightning_module, getattr(trainer, "datamodule", None))):
        for name, value in {**owner.hparams_initial, **owner.hparams}.items():
            for length in _lengths(value):
                rows = training_rows()
                if rows <= length and (length <= 2 * rows or owner is not trainer.lightning_module):
                    raise PrivacyError(
                        f"the hyperparameter {name!r} of {type(owner).__name__} looks like the "
                        "training data, which every checkpoint would hold. Leave it out, with "
                        f"save_hyperparameters(ignore=[{name!r}])",
                    )


def _lengths(tree: object) -> list[int]:
    """The lengths of the arrays, tables, data sets and long containers in `tree`."""
    found = []

    def is_long(value: object) -> bool:
        value = value.dataset if isinstance(value, DataLoader) else value
        sized = isinstance(value, Sized) and not isinstance(value, str | bytes | type)
        if long := sized and getattr(value, "ndim", 1) > 0 and len(value) > 8:  # type: ignore[arg-type]
            found.append(len(value))  # type: ignore[arg-type]
        return long

    map_leaves(lambda leaf: leaf, tree, is_long)
    return found


def with_ledger(
    dump: Callable[..., dict[str, Any]], state: Callable[[], object], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Dumps a checkpoint, and adds the ledger even if `save_weights_only` leaves out the callbacks'
    states."""
    checkpoint = dump(*args, **kwargs)
    if "callbacks" not in checkpoint:
        checkpoint["callbacks"] = {CALLBACK: state()}
    return checkpoint


def _load_with_ledger(cls: type, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    loaded = _load(cls, checkpoint, *args, **kwargs)
    states = checkpoint.get("callbacks", {}).values()
    ours = (own for own in states if isinstance(own, dict) and own.keys() == {"unit", "ledger"})
    if isinstance(loaded, LightningModule) and (ledgers := [own["ledger"] for own in ours]):
        modules.carry(loaded, ledgers)
    return loaded


# load_from_checkpoint calls no callback, and leaves no trace of its file on the module.
_load = saving._load_state
saving._load_state = functools.wraps(_load)(_load_with_ledger)
