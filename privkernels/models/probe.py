"""A linear head on a frozen model, whose features are computed once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data import spill
from ..runtime.ranks import ALONE, Ranks
from ..runtime.snapshot import Snapshot, unchanged
from . import cache
from .classifier import PADDING, Classifier, padded_width
from .scattering import Scattering

IMAGES, TOKENS = 32, 2048  # at once
REMEDY = "pass --finetune lora or full"


@dataclass
class Whitening:
    """Subtracts `mean`, and mixes the channels by `matrix` at each position."""

    mean: Tensor
    matrix: Tensor  # symmetric

    def mixed(self, x: Tensor) -> Tensor:
        matrix = self.matrix.to(x)
        if len(matrix) == x.shape[1]:
            return x @ matrix
        return (matrix @ x.unflatten(1, (len(matrix), -1))).flatten(1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.mixed(x - self.mean.to(x))


class NoHead(ValueError):
    """The model's logits are not those of one linear layer."""


def rows_differ(
    alone: np.ndarray, beside: np.ndarray, device: torch.device, *, bfloat16: bool
) -> bool:
    """Whether other rows have changed a frozen model's output for one row, beyond rounding."""
    # A GPU's convolutions round to TF32, by kernels that vary with the batch's size.
    share = 0.05 if bfloat16 else 1e-3 if device.type == "cpu" else 1e-2
    return bool(np.linalg.norm(beside - alone) > share * np.linalg.norm(alone))


def head_of(module: Any) -> Any:
    if hasattr(module, "get_classifier"):  # timm's
        return module.get_classifier()
    body = set(module.base_model.modules()) if hasattr(module, "base_model") else ()
    layers = [m for m in module.modules() if m not in body and [*m.parameters(recurse=False)]]
    return layers[-1] if layers else None


@dataclass(kw_only=True)
class Probe(Classifier):
    """A linear probe. `encode` computes the frozen `body`'s features, and `module` is the linear
    layer that takes them once they are whitened."""

    body: Classifier
    bfloat16: bool = False
    cache: Path | None = None
    ranks: Ranks = ALONE
    whitening: Whitening | None = None
    unsaved: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def on(cls, body: Classifier, **options: Any) -> "Probe":
        if not isinstance(head := head_of(body.module), nn.Linear):
            raise NoHead(f"this model does not end in a linear layer: {REMEDY}")
        body.module.eval()
        own = nn.Linear(head.in_features, head.out_features, head.bias is not None)
        for parameter in (*own.parameters(), *head.parameters()):
            nn.init.zeros_(parameter)
        probe = cls(own.to(head.weight), body=body, resolution=body.resolution, **options)
        probe.plain = probe._folded
        return probe

    @property
    def channels(self) -> int:
        """The number of channels to whiten. Scattering's features are maps, all of whose positions
        are whitened alike."""
        module: Any = self.body.module
        return self.width // module[0].cells if self._is_scattering else self.width

    @property
    def width(self) -> int:
        return self._head.in_features

    @property
    def _head(self) -> nn.Linear:
        return head_of(self.body.module)

    @property
    def _is_scattering(self) -> bool:
        return isinstance(next(self.body.module.children(), None), Scattering)

    @property
    def centres(self) -> bool:
        return self._head.bias is not None

    @torch.no_grad()
    def _folded(self, own: Any) -> nn.Module:
        """The whole model, with the whitening inside its head."""
        head, whitening = self._head, self.whitening
        assert whitening is not None
        head.weight.copy_(weight := whitening.mixed(own.weight.double()))
        if head.bias is not None:
            head.bias.copy_(own.bias - weight @ whitening.mean.to(weight))
        return self.body.module

    def state_dict(self) -> dict[str, Tensor]:
        return vars(self.whitening) if self.whitening else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.whitening = Whitening(**state) if state else None

    def encode(self, x: Any) -> Tensor:
        x = self.body.encode(x)
        name = "" if self._is_scattering else self._name(x)  # those are large, and quickly made
        path = self.cache / name if self.cache and name else None
        if path and self.ranks.table(path.exists()).all():
            return cache.read(path, len(x))
        order, features = self._computed(x)
        features = features if order is None else spill.take(features, order.argsort())
        if name and self.ranks.first:
            self.unsaved[name] = features
        return torch.from_numpy(features)

    def keep(self, folder: Path | None) -> None:
        while folder and self.unsaved:
            name, features = self.unsaved.popitem()
            cache.write(folder / name, features)

    def tensors(self) -> list[Tensor]:
        """All the weights and buffers that the features depend on."""
        head = self._head
        layers = [layer for layer in self.body.module.modules() if layer is not head]
        return [t for layer in layers for t in (*layer.parameters(False), *layer.buffers(False))]

    def _name(self, x: Any) -> str:
        facts = self.resolution, self.bfloat16, x.dtype, x.shape
        return f"{cache.digest(self.tensors(), x, facts)}.npy"

    def _computed(self, x: Any) -> tuple[np.ndarray | None, np.ndarray]:
        """The order in which the rows were computed, or None for their own, and their features in
        that order. A text's padding depends on its own length alone."""
        order, groups, most = None, [np.arange(len(x))], [IMAGES]
        if self.body.tokenise:
            lengths = torch.cat([(part != PADDING).sum(1) for part in x.split(2**16)]).numpy()
            widths = padded_width(lengths)
            groups = [np.flatnonzero(widths == width) for width in np.unique(widths)]
            order, most = np.concatenate(groups), [max(1, TOKENS // w) for w in np.unique(widths)]
        pieces = [
            piece
            for rows, size in zip(groups, most, strict=True)
            for piece in np.array_split(rows, math.ceil(len(rows) / size))
        ]
        with unchanged(self.body.module) as snapshot:
            self._check(x, pieces[0], snapshot)
            parts = self._each(x, pieces, snapshot)
            return order, spill.gather(parts, np.float32, (len(x), self.width))

    def _each(self, x: Any, pieces: list[np.ndarray], snapshot: Snapshot) -> Iterator[np.ndarray]:
        ranks, hidden = self.ranks, None if self.ranks.first else True
        starts = range(0, len(pieces), ranks.size)
        # The bar has no count, since that of the records may be secret.
        for start in tqdm(
            starts, bar_format="features: {l_bar}{bar}|", leave=False, disable=hidden
        ):
            own = pieces[start : start + ranks.size][ranks.rank :][:1]
            for parts in ranks.on_each(partial(self._checked, [x[rows] for rows in own], snapshot)):
                yield from parts

    @torch.no_grad()
    def _features(self, x: Any) -> np.ndarray:
        body, head = self.body, self._head
        inputs = body.inputs(torch.as_tensor(x))
        if body.resolution:
            inputs = inputs.contiguous(memory_format=torch.channels_last)  # a fifth quicker
        with (
            head.register_forward_hook(lambda _, taken, __: taken[0]),
            torch.autocast(body.device.type, torch.bfloat16, enabled=self.bfloat16),
        ):
            found = body.call(body.module, inputs)
        if found.shape != (len(x), head.in_features):
            raise NoHead(f"this model's last linear layer does not give its logits: {REMEDY}")
        return found.float().nan_to_num(0, 0, 0).cpu().numpy()

    def _checked(self, batches: list[Any], snapshot: Snapshot) -> list[np.ndarray]:
        """Each batch's features, checked for mixing between rows. A body may mix on some data only,
        so two rows of every batch are also run alone. One would not do, as it could be the outlier
        that moves all the others."""
        found = []
        for x in batches:
            found.append(features := self._features(x))
            snapshot.restore_buffers()
            for row in () if self._is_scattering else {0, len(x) - 1}:  # our own mixes none
                self._compare(self._features(x[row : row + 1])[0], features[row])
                snapshot.restore_buffers()
        return found

    def _check(self, x: Any, rows: np.ndarray, snapshot: Snapshot) -> None:
        """Refuses a body that mixes rows. The privacy engine sees only the head, so it cannot check
        that."""
        pair = torch.as_tensor(x[rows[[0, 0]]])
        other = pair.clone()
        if self.body.tokenise:
            other[1] = (pair[1] == 0).to(pair.dtype).where(pair[1] != PADDING, PADDING)
        else:
            other[1] = pair[1] + 128 if pair.dtype == torch.uint8 else pair[1].abs() + 1
        alone, beside = self._checked([pair, other], snapshot)
        self._compare(alone[0], beside[0])

    def _compare(self, alone: np.ndarray, beside: np.ndarray) -> None:
        if rows_differ(alone, beside, self.body.device, bfloat16=self.bfloat16):
            raise ValueError(f"this model's features depend on the rest of the batch: {REMEDY}")
