"""Captions as token ids. No vocabulary is learned from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .classifier import PADDING
from .pretrained import hf_tokenizer

BERT = "google-bert/bert-base-uncased"


@dataclass
class Tokenizer:
    size: int
    start: int
    end: int
    limit: int  # on a caption's tokens, with the start and the end
    encode: Callable[[Sequence[str]], list[list[int]]]
    decode: Callable[[list[int]], str]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Padded ids [texts, width]. Few widths are used, since the privacy engine checks each new
        shape once."""
        rows = [
            [self.start, *ids[: self.limit - 2], self.end] for ids in self.encode(texts or [""])
        ]
        width = min(self.limit, -(-(max(map(len, rows)) - 1) // 8) * 8 + 1)
        return np.array([row + [PADDING] * (width - len(row)) for row in rows])[: len(texts)]


def load(name: str, limit: int, lead: str = "") -> Tokenizer:
    """`lead` goes before each text: a space, where the texts follow a prompt."""
    if name == "bytes":
        return Tokenizer(
            258,
            256,
            257,
            limit,
            lambda texts: [[*" ".join(t.lower().split()).encode(errors="replace")] for t in texts],
            lambda ids: bytes(i for i in ids if i < 256).decode(errors="replace"),
        )
    try:
        source = BERT if name == "bert" else name.removeprefix("hf:")
        found = hf_tokenizer(source)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load the tokenizer {name}; --tokenizer bytes needs no download. {error}"
        ) from error
    ends = [found.sep_token_id, found.eos_token_id]
    starts = [found.cls_token_id, found.bos_token_id, found.pad_token_id]
    end = next((i for i in ends if i is not None), len(found))
    return Tokenizer(
        max(len(found), end + 1),
        next((i for i in starts if i is not None), end),
        end,
        limit,
        lambda texts: found([lead + t for t in texts], add_special_tokens=False, verbose=False)[
            "input_ids"
        ],
        lambda ids: found.decode(
            [i for i in ids if i < len(found)], skip_special_tokens=True
        ).strip(),
    )
