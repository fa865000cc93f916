"""What was spent, in files: beside or inside saved weights, and in a run's journal of its steps."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...runtime import storage
from ..accounting import Accountant
from ..errors import PrivacyError

STATEMENT, JOURNAL = "privacy.json", "privacy-ledger.json"
SPENT = "privacy_spent"


def write(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False).encode())


def read(path: Path) -> dict[str, Any]:
    try:
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}, which says what was spent: {error}") from error
    return content


def digests(folder: Path) -> dict[str, str]:
    """Of the weights that a record is about."""
    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def announce(folder: Path, ledger: Accountant) -> None:
    """Before weights are written, so that a save which is cut short leaves none without a record.
    An older record stays, and is refused once the weights differ from it."""
    if not (folder / STATEMENT).exists():
        write(folder / STATEMENT, {"sha256": None, "ledger": ledger.state_dict()})


def write_record(folder: Path, ledger: Accountant, figures: Mapping[str, object] = {}) -> None:
    """Says what the weights that are now in `folder` have spent."""
    write_to_configs(folder, ledger)
    write(folder / STATEMENT, {**figures, "sha256": digests(folder), "ledger": ledger.state_dict()})


def write_to_configs(folder: Path, ledger: Accountant) -> None:
    """Transformers and PEFT load no other files than their own, from a folder or from a hub."""
    state = ledger.state_dict()
    if (path := folder / "config.json").exists() and "model_type" in (config := read(path)):
        write(path, config | {SPENT: json.dumps(state)})
    if (path := folder / "adapter_config.json").exists():
        config = read(path)
        # PEFT drops the fields that it does not know. This one is free in form.
        free = (config.get("auto_mapping") or {}) | {SPENT: json.dumps(state)}
        write(path, config | {"auto_mapping": free})


def read_record(folder: Path, *, checked: bool = True) -> dict[str, Any]:
    """If `checked`, it refuses one that is about other weights than the folder's."""
    record = read(folder / STATEMENT)
    if not {"sha256", "ledger"} <= record.keys():
        raise ValueError(
            f"{folder / STATEMENT} is damaged, and does not say what was spent: restore it, or "
            "save the model again with its trainer"
        )
    if checked and record["sha256"] not in (None, digests(folder)):
        raise PrivacyError(
            f"the weights in {folder} are not those that its ε is about: a save was cut short, or "
            "something has overwritten them. Save the model again with its trainer, or resume "
            f"from a checkpoint. If they are public, delete {STATEMENT}."
        )
    if record["ledger"].get("unit") == "person":  # up to version 0.3.0 only the settings named it
        record["ledger"].setdefault("unit_name", record.get("unit"))
    return record


def origin(module: nn.Module) -> Path | None:
    """The folder that `from_pretrained` loaded."""
    name = vars(module).get("name_or_path")
    return Path(name) if name and Path(name).is_dir() else None


def is_from_config(module: nn.Module) -> bool:
    """Whether a model has a folder's config and none of its weights. It takes two signs: it lacks
    what `from_pretrained` leaves on a model, and no matrix is correlated with the stored one."""
    if (folder := origin(module)) is None or "_weight_conversions" in vars(module):
        return False
    matrices = {name: p for name, p in module.named_parameters() if p.ndim > 1}
    if not matrices or any(type(p) is not nn.Parameter or p.is_meta for p in matrices.values()):
        return False
    from safetensors import safe_open

    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in matrices.keys() & file.keys():
                own, stored = matrices.pop(name).detach()[:64], file.get_slice(name)[:64]
                if own.shape != stored.shape:
                    return False
                pair = torch.stack([own.cpu().float().flatten(), stored.float().flatten()])
                if not pair.corrcoef()[0, 1].abs() < 0.6:
                    return False
    return not matrices


def in_configs(module: nn.Module) -> Iterator[dict[str, Any]]:
    """The ledgers that `write_to_configs` left for `from_pretrained`."""
    own = vars(module)
    holders = [getattr(own.get("config"), "__dict__", None)]
    if isinstance(adapters := own.get("peft_config"), dict):
        holders += [getattr(config, "auto_mapping", None) for config in adapters.values()]
    return (json.loads(holder[SPENT]) for holder in holders if holder and SPENT in holder)


def note_steps(folder: Path, ledger: Accountant) -> None:
    """Before these steps' results are saved or shown. It outlasts checkpoints that are deleted."""
    known = read(folder / JOURNAL) if (folder / JOURNAL).exists() else {}
    state = json.loads(json.dumps(ledger.state_dict()))
    if known.get(ledger.name) != state:
        write(folder / JOURNAL, known | {ledger.name: state})


def with_later(saved: Mapping[str, Any], journals: Iterable[Path]) -> Iterator[Mapping[str, Any]]:
    """A saved ledger, and those of every run in the journals that went on from any of its steps."""
    yield saved
    for path in {folder / JOURNAL for folder in journals}:
        for other in read(path).values() if path.is_file() else ():
            if any(other.get(k, {}).keys() & saved.get(k, {}).keys() for k in ("signed", "runs")):
                yield other


def charge(ledger: Accountant, saved: Mapping[str, Any], journals: Iterable[Path] = ()) -> None:
    for state in with_later(saved, journals):
        ledger.load_state_dict(state)
