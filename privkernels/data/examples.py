"""Labelled examples, and splitting them."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import spill

CHANNELS = (1, 3, 4, 2)
MOST_CLASSES = 100_000
Label = int | str


@dataclass
class Examples:
    """x is texts [N], vectors [N, d] or images [N, C, H, W]; y is integers or strings [N]."""

    x: Any
    y: np.ndarray
    names: dict[Label, str] = field(default_factory=dict)  # how the user spells or calls a label
    columns: dict[str, Any] | None = None  # a table's, each with the rule that encodes it
    files: list[str] | None = None  # an image folder's

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        return dataclasses.replace(self, x=spill.take(self.x, rows), y=self.y[rows], files=None)

    @property
    def kind(self) -> str:
        return {1: "text", 4: "image"}.get(self.x.ndim, "vector")

    def _records(self) -> Iterator[bytes]:
        for x, y in zip(self.x, self.y.tolist(), strict=True):
            yield f"{y!r}:".encode() + (
                x.encode(errors="replace") if isinstance(x, str) else x.tobytes()
            )

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for record in self._records():
            digest.update(len(record).to_bytes(8, "little") + record)
        return digest.hexdigest()

    def hashes(self, purpose: str) -> np.ndarray:
        """A number in [0, 1] for each record, from its own content and the purpose alone."""
        salt = hashlib.sha256(purpose.encode()).digest()
        hashes = (hashlib.blake2b(r, key=salt, digest_size=8).digest() for r in self._records())
        return np.frombuffer(b"".join(hashes), "<u8") / 2.0**64

    def hold_out(self, share: float, purpose: str) -> tuple["Examples", "Examples"]:
        """(kept, held out). Going by position would let one added record move many others."""
        held = self.hashes(purpose) < share
        return self[~held], self[held]


Splits = tuple[Examples, Examples | None]


def as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(values)


def _converted(x: np.ndarray, dtype: Any) -> np.ndarray:
    if x.dtype == dtype and x.flags.c_contiguous and x.flags.writeable:
        return x
    scale = np.uint8(255 if x.dtype == bool and x.ndim == 4 else 1)
    with np.errstate(over="ignore"):
        return spill.gather((x[part] * scale for part in spill.chunks(x)), dtype, x.shape)


def from_arrays(x: Any, y: Any, where: object) -> Examples:
    """Checks arrays of any source, and puts images' channels first."""
    if isinstance(x, list | tuple) and x and isinstance(x[0], str):
        x = np.array(x, object)
    x = x if isinstance(x, spill.Texts) else as_array(x)
    y = as_array(y)
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim != 1 or x.ndim == 0 or len(x) != len(y):
        raise ValueError(
            f"{where}: x {x.shape} and y {y.shape} must have one row and one label per example"
        )
    if 0 in x.shape:
        raise ValueError(f"{where} holds no examples")
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all():
        raise ValueError(f"{where}: labels must be whole numbers or text")
    y = y.astype(np.int64 if y.dtype.kind in "biuf" else str)
    if x.ndim == 1 and x.dtype.kind in "UO":
        return Examples(spill.Texts(map(str, x)), y)
    if x.dtype.kind not in "biuf" or x.ndim > 4:
        raise ValueError(
            f"{where}: x must be numbers in at most four dimensions, not {x.dtype} {x.shape}"
        )
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[1] not in CHANNELS and x.shape[3] in CHANNELS:
        x = x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.dtype.kind in "biu":
        if x.min() < 0 or x.max() > 255:
            raise ValueError(f"{where}: integer images must lie in 0 to 255; give others as floats")
        return Examples(_converted(x, np.uint8), y)
    x = _converted(x, np.float32)
    finite = [np.isfinite(x[part]).all(tuple(range(1, x.ndim))) for part in spill.chunks(x)]
    bad = np.flatnonzero(~np.concatenate(finite))
    if len(bad):
        raise ValueError(
            f"{where}: row {bad[0]} of x has a NaN or an infinity ({len(bad)} rows in all)"
        )
    return Examples(x, y)


def find_classes(*parts: Examples) -> list[Label]:
    """The set of labels counts as public. Small whole numbers keep their own index."""
    labels = np.unique(np.concatenate([part.y for part in parts]))
    if not 2 <= len(labels) <= MOST_CLASSES:
        raise ValueError(
            f"the data must have between 2 and {MOST_CLASSES} labels, not {len(labels)}"
        )
    if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < 2 * len(labels) + 10:
        return list(range(labels[-1] + 1))
    return labels.tolist()


def class_indices(examples: Examples, classes: list[Label]) -> np.ndarray:
    index = {str(label): i for i, label in enumerate(classes)}
    labels, inverse = np.unique(examples.y, return_inverse=True)
    if unknown := [label for label in labels.tolist() if str(label) not in index]:
        raise ValueError(f"the data has label {unknown[0]!r}, which the model was not trained on")
    return np.array([index[str(label)] for label in labels.tolist()], np.int64)[inverse]
