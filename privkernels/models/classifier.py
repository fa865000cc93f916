"""A module together with the fixed rules that turn stored examples into its logits."""

import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import spill
from ..runtime.transfer import prefetched, sent

Shape = tuple[int, ...]
PADDING = -1
WORD_BUCKETS = 2**15


def hashed_words(texts: Sequence[str], max_tokens: int) -> list[list[int]]:
    """A hash needs no vocabulary, which would have to be learned from the private texts."""
    words = (re.findall(r"\w+|[^\w\s]", text.casefold())[:max_tokens] for text in texts)
    return [[zlib.crc32(word.encode()) % WORD_BUCKETS for word in row] for row in words]


def padded_width(lengths: np.ndarray) -> np.ndarray:
    """Rounds lengths up to a multiple of 8, since the privacy engine checks each new shape once."""
    return -(-lengths.clip(min=1) // 8) * 8


def _standard_call(module: nn.Module, x: Tensor) -> Tensor:
    return module(x)


@dataclass
class Classifier:
    module: nn.Module
    call: Callable[[nn.Module, Tensor], Tensor] = _standard_call
    tokenise: Callable[[Sequence[str]], list[list[int]]] | None = None
    # Layers that a private run keeps in eval mode: a pretrained model's BatchNorm.
    frozen_statistics: list[nn.Module] = field(default_factory=list)
    # The module in the form whose weights are published, such as with LoRA merged.
    plain: Callable[[nn.Module], nn.Module] = lambda module: module
    resolution: int = 0  # to which a pretrained model's call resizes images
    max_tokens: int = 0  # to which `tokenise` cuts a text
    channels_last: bool = False  # the layout of its images, which convolutions keep

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def freeze_statistics(self) -> None:
        for layer in self.frozen_statistics:
            layer.eval()

    def encode(self, x: Any) -> Any:
        """Converts stored examples to a tensor, and tokenises texts. Lazy examples stay lazy."""
        if self.tokenise is None:
            return torch.from_numpy(x) if isinstance(x, np.ndarray) else x
        flat = spill.Appender(np.int32)
        lengths: list[int] = []
        for start in range(0, len(x), 4096):
            rows = self.tokenise(list(x[start : start + 4096]))
            flat.add(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        ids, padding = flat.finish(), np.full(max(lengths) + 8, PADDING)
        parts = (
            part
            for length, end in zip(lengths, itertools.accumulate(lengths), strict=True)
            for part in (ids[end - length : end], padding[length:])
        )
        return torch.from_numpy(spill.gather(parts, np.int32, (len(x), len(padding))))

    def inputs(self, x: Tensor) -> Tensor:
        """Encoded rows -> the model's input, on its device."""
        parameter = next(self.module.parameters())
        if self.tokenise:
            longest = (x != PADDING).any(0).sum().numpy()
            return sent(x[:, : int(padded_width(longest))], parameter.device).long()
        scaled = prefetched(x, parameter.device).to(parameter.dtype)
        return scaled / 64 - 2 if x.dtype == torch.uint8 else scaled

    def laid_out(self, x: Tensor) -> Tensor:
        if self.channels_last:  # vmap takes no memory_format
            return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return x.contiguous()

    def made_up(self, like: Any, rows: int = 2) -> Tensor:
        """Encoded rows with the shape of the examples `like`, and none of their values. A text has
        the greatest length that is allowed."""
        if self.tokenise:
            return self.encode(["This is a text. " * max(1, self.max_tokens)] * rows)
        draws, shape = np.random.default_rng(0), (rows, *like.shape[1:])
        if str(like.dtype).endswith("uint8"):
            return torch.from_numpy(draws.integers(256, size=shape, dtype=np.uint8))
        # Below 1 they are valid as indices and as probabilities too.
        return torch.from_numpy(0.99 * draws.random(shape, np.float32))
