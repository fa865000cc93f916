"""The one look-up of what a model has behind it, which every entry point makes."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ...runtime.ranks import Ranks
from ..accounting import Accountant
from ..accounting.run_ledger import ledger_of
from . import files, marks, modules


def look_up(
    ledger: Accountant,
    module: nn.Module,
    *,
    folders: Iterable[Path] = (),
    other_people: bool = False,
    ranks: Ranks | None = None,
) -> None:
    """Charges `ledger` with the private steps behind the module's weights, each step once.

    It looks on the module and its parts, in the folders and configs that `from_pretrained` loaded,
    in the journals of those runs, and in this machine's index. What it does not find is public.

    Args:
        ledger: Where to charge them.
        module: The model, with its initial weights loaded.
        folders: More folders that weights were loaded from. Those with no record are passed over.
        other_people: The caller's word that all those steps were on other people's data.
            They are then put aside, for a later run without that word.
        ranks: The processes that make this call together. They all get what any of them finds.

    Raises:
        PrivacyError: A record is about other weights, or protects another kind of unit.
    """

    def found() -> dict[str, object]:
        look_here(own := copy.deepcopy(ledger), module, folders, aside=other_people)
        return own.state_dict()

    for state in (ranks or Ranks()).on_each(found):
        ledger.load_state_dict(state)
    if other_people:
        ledger.caveats.add("other_people")
    else:
        ledger.charge_aside()


def look_here(
    ledger: Accountant, module: nn.Module, folders: Iterable[Path] = (), *, aside: bool = False
) -> None:
    """In this process. What earlier runs have put aside stays so."""
    take, parts = ledger.put_aside if aside else ledger.load_state_dict, list(module.modules())

    def take_from(holders: Iterable[nn.Module]) -> None:
        for state in modules.states_of(holders):
            take(state)

    take_from(part for part in parts if not modules.was_loaded(part))
    modules.charge_saved(ledger, map(marks.sample, module.parameters()), aside=aside)
    take_from(filter(modules.was_loaded, parts))  # after the index, which knows their later steps
    for state in in_files(parts, folders, checked=not aside):
        take(state)


def in_files(
    parts: Iterable[nn.Module], folders: Iterable[Path] = (), *, checked: bool
) -> Iterator[Mapping[str, Any]]:
    """The ledgers in the configs and folders that these modules were loaded from."""
    # A module with a record has had its files looked at, and they may have been overwritten since.
    loaded = [part for part in parts if not modules.has_record(part)]
    fresh = {inner for part in loaded if files.is_from_config(part) for inner in part.modules()}
    loaded = [part for part in loaded if part not in fresh]
    for part in loaded:
        yield from files.in_configs(part)
    for folder in dict.fromkeys([*folders, *filter(None, map(files.origin, loaded))]):
        if (folder / files.STATEMENT).is_file():
            saved = files.read_record(folder, checked=checked)["ledger"]
            yield from files.with_later(saved, [folder, folder.parent])
        # A run of our trainers, or its model/, which had no record up to version 0.3.0.
        elif stored := ledger_of(folder.parent if folder.name == "model" else folder):
            yield stored
