"""What a captioner has learned: its captions, its use of the image, and zero-shot classes."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from .caption import Captioning

PROMPT = "this is a photo of a"
# Among a caption's words, these carry its grammar. A fixed list stands in for a tagger.
FUNCTION_WORDS = {
    "a", "an", "the", "of", "in", "on", "at", "to", "with", "and", "or", "is", "are", "by", "for",
    "from", "as", "into", "over", "under", "above", "below", "left", "right", "near", "behind",
    "through", "while", "his", "her", "its", "their", "up", "down",
}  # fmt: skip


def _trigrams(words: list[str]) -> list[list[str]]:
    return [words[start : start + 3] for start in range(0, len(words), 3)]


def reorderings(caption: str) -> list[str]:
    """As in ARO's order tests: the content words shuffled, the other words, the trigrams, and the
    words within each trigram. Each that can differ from the caption does."""
    words, chance = caption.lower().split(), random.Random(caption)

    def shuffled(items: list[Any]) -> list[Any]:
        return chance.sample(items, len(items))

    def among(function: bool) -> list[str]:
        moved = iter(shuffled([w for w in words if (w in FUNCTION_WORDS) == function]))
        return [next(moved) if (w in FUNCTION_WORDS) == function else w for w in words]

    rules: list[Callable[[], list[str]]] = [
        lambda: among(False),
        lambda: among(True),
        lambda: [word for part in shuffled(_trigrams(words)) for word in part],
        lambda: [word for part in _trigrams(words) for word in shuffled(part)],
    ]
    tries = (next((t for t in (rule() for _ in range(8)) if t != words), None) for rule in rules)
    return [" ".join(wrong) for wrong in tries if wrong]


def _scored(task: Captioning, memory: Tensor, texts: Sequence[str]) -> Tensor:
    return task.token_losses(memory, task.tensor(task.tokenizer(texts)), memory=True).cpu()


@torch.no_grad()
def use_of_image_and_order(task: Captioning) -> dict[str, Tensor]:
    """Each caption's loss with the image before it, and whether its loss with its own is lower
    than that of all its reorderings. NaN where there is no such image or reordering."""
    mismatched, ordered, last = [], [], None
    for batch in task.batches():
        if not (usable := task.usable(batch)).any():
            continue
        memory = task.logits(task.images(batch.pixels[usable]))
        captions = [caption for caption, kept in zip(batch.captions, usable, strict=True) if kept]
        others = torch.cat([memory[:1] if last is None else last, memory[:-1]])
        mismatched.append(_scored(task, others, captions))
        options, last = [reorderings(caption) for caption in captions], memory[-1:]
        best = torch.full((len(captions),), torch.inf)
        for number in range(max(map(len, options))):
            rows = [row for row, wrong in enumerate(options) if len(wrong) > number]
            losses = _scored(task, memory[rows], [options[row][number] for row in rows])
            best[rows] = best[rows].minimum(losses.float())
        ordered.append((_scored(task, memory, captions) < best).where(best.isfinite(), torch.nan))
    return {
        "mismatched_caption_loss": torch.cat([torch.zeros(0, device="cpu"), *mismatched])[1:],
        "order_accuracy": torch.cat([torch.zeros(0, device="cpu"), *ordered]),
    }


@torch.no_grad()
def write_captions(task: Captioning, pixels: np.ndarray) -> list[str]:
    """Greedily."""
    tokenizer, memory = task.tokenizer, task.logits(task.images(pixels))
    ids = task.tensor(np.full((len(pixels), 1), tokenizer.start))
    while ids.shape[1] < tokenizer.limit and not (ids[:, 1:] == tokenizer.end).any(1).all():
        ids = torch.cat([ids, task.logits(memory, ids, memory=True)[:, -1:].argmax(2)], 1)
    rows = ([*row, tokenizer.end] for row in ids[:, 1:].tolist())
    return [tokenizer.decode(row[: row.index(tokenizer.end)]) for row in rows]


def _candidates(names: Sequence[str], prompt: str) -> tuple[list[str], list[int]]:
    """A text for every comma-separated synonym, and its class."""
    synonyms = [
        (s.strip(), i) for i, name in enumerate(names) for s in name.split(",") if s.strip()
    ]
    return [f"{prompt} {s.replace('_', ' ')}".strip() for s, _ in synonyms], [
        i for _, i in synonyms
    ]


def fits(task: Captioning, names: Sequence[str], prompt: str) -> bool:
    tokens = task.tokenizer.encode(_candidates(names, prompt)[0])
    return max(map(len, tokens)) + 2 <= task.tokenizer.limit


def _by_loss(task: Captioning, memory: Tensor, texts: list[str]) -> Tensor:
    return torch.stack([_scored(task, memory, [text] * len(memory)) for text in texts]).argmin(0)


def _by_tree(task: Captioning, memory: Tensor, texts: list[str]) -> Tensor:
    """Walks the candidates' prefix tree by the highest logit, and never goes back. Where a label is
    complete, the end of the caption and a full stop compete with its continuations."""
    tokenizer = task.tokenizer
    paths = [[tokenizer.start, *ids, tokenizer.end] for ids in tokenizer.encode(texts)]
    stop = tokenizer.encode(["."])[0][-1]
    chosen = torch.zeros(len(memory), dtype=torch.long)
    pending = [(torch.arange(len(memory)), list(range(len(paths))), 1)]
    while pending:
        rows, alive, depth = pending.pop()
        if all(paths[i] == paths[alive[0]] for i in alive):
            chosen[rows] = alive[0]
            continue
        children = sorted({paths[i][depth] for i in alive})
        best = torch.zeros(len(rows), dtype=torch.long)
        if len(children) > 1:
            prefix = task.tensor(np.tile(paths[alive[0]][:depth], (len(rows), 1)))
            logits = task.logits(memory[rows], prefix, memory=True)[:, -1].cpu()
            logits[:, tokenizer.end] = logits[:, [tokenizer.end, stop]].amax(1)
            best = logits[:, children].argmax(1)
        for place in best.unique().tolist():
            following = [i for i in alive if paths[i][depth] == children[place]]
            pending.append((rows[best == place], following, depth + 1))
    return chosen


@torch.no_grad()
def zero_shot(
    task: Captioning,
    pixels: Iterable[np.ndarray],
    labels: np.ndarray,
    names: Sequence[str],
    prompt: str,
) -> dict[str, float]:
    """`pixels` are micro-batches, and `labels` index `names`."""
    texts, classes = _candidates(names, prompt)
    if not fits(task, names, prompt):
        raise ValueError(f"the prompt and a label exceed the model's {task.tokenizer.limit} tokens")
    task.model.eval()
    memories = (task.logits(task.images(part)) for part in pixels)
    found = [
        [choose(task, memory, texts) for choose in (_by_loss, _by_tree)] for memory in memories
    ]
    right = [np.take(classes, torch.cat(parts)) == labels for parts in zip(*found, strict=True)]
    return {
        "zero_shot_by_loss": float(right[0].mean()),
        "zero_shot_by_tree": float(right[1].mean()),
        "zero_shot_chance": 1 / len(names),
    }
