"""What a captioner has learned: its captions, its use of the image, and zero-shot classes."""

import importlib.util
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.pairs.batches import Decoded
from .captioner import CaptionPrediction

PROMPT = "this is a photo of a"
CANDIDATES, MOST_RETRIEVED, MOST_WRITTEN = 10, 200, 500  # images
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


def _scored(task: CaptionPrediction, memory: Tensor, texts: Sequence[str]) -> Tensor:
    return task.token_losses(memory, task.tensor(task.tokenizer(texts)), memory=True).cpu()


def _usable(task: CaptionPrediction, share: float = 1.0) -> Iterator[tuple[Tensor, list[str]]]:
    """Micro-batches of images, as the decoder's memory, with their captions."""
    for batch in task.batches(share=share):
        if (usable := task.usable(batch)).any():
            captions = [text for text, kept in zip(batch.captions, usable, strict=True) if kept]
            yield task.logits(task.seen(batch)[task.tensor(usable)]), captions


def _share(task: CaptionPrediction, count: int) -> float:
    return count / min(len(task), task.most_scored or len(task))


@torch.no_grad()
def use_of_image_and_order(task: CaptionPrediction) -> dict[str, Tensor]:
    """Two tests of each caption: its loss with the previous record's image, and whether its loss
    with its own image is below that of all its reorderings (NaN if it has none)."""
    mismatched, ordered, last = [], [], None
    for memory, captions in _usable(task):
        others = torch.cat([memory[:1] if last is None else last, memory[:-1]])
        mismatched.append(_scored(task, others, captions))
        last = memory[-1:]
    for memory, captions in _usable(task, task.reordered_share):
        options = [reorderings(caption) for caption in captions]
        best = torch.full((len(captions),), torch.inf, device="cpu")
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
def retrieval(task: CaptionPrediction) -> dict[str, float]:
    """How often a caption's loss is lowest with its own image, among ten. A tie is a miss."""
    parts = list(_usable(task, _share(task, MOST_RETRIEVED)))
    if (count := sum(len(captions) for _, captions in parts)) < CANDIDATES:
        return {}
    memories, right, start = torch.cat([memory for memory, _ in parts]), 0, 0
    for _, captions in parts:
        rows, start = torch.arange(start, start + len(captions)), start + len(captions)
        own, *others = (
            _scored(task, memories[(rows + shift) % count], captions) for shift in range(CANDIDATES)
        )
        right += int((own < torch.stack(others).amin(0)).sum())
    return {"retrieval_accuracy": right / count, "retrieval_chance": 1 / CANDIDATES}


def has_cider() -> bool:
    return importlib.util.find_spec("pycocoevalcap") is not None


def cider(task: CaptionPrediction) -> dict[str, float]:
    """The CIDEr score against all of each image's captions, if pycocoevalcap is installed. That
    package's tokenizer needs Java, so it is not used."""
    if not has_cider():
        return {}
    from pycocoevalcap.cider.cider import Cider

    def words(text: str) -> str:
        return " ".join(re.findall(r"\w+", text.lower()))

    written, references = {}, {}
    for batch in task.batches(share=_share(task, MOST_WRITTEN)):
        texts = write_captions(task, batch)
        for place in np.flatnonzero(task.usable(batch)):
            row = int(batch.rows[place])
            if own := [*filter(None, map(words, task.loader.captions(row)))]:
                written[row], references[row] = [words(texts[place])], own
    return {"cider": float(Cider().compute_score(references, written)[0])} if written else {}


@torch.no_grad()
def write_captions(task: CaptionPrediction, batch: Decoded) -> list[str]:
    """Writes a caption for each image, by greedy decoding."""
    tokenizer, memory, past = task.tokenizer, task.logits(task.seen(batch)), None
    ids = task.tensor(np.full((len(memory), 1), tokenizer.start))
    while ids.shape[1] < tokenizer.limit and not (ids[:, 1:] == tokenizer.end).any(1).all():
        logits, past = task.next_logits(memory, ids, past)
        ids = torch.cat([ids, logits.argmax(1, keepdim=True)], 1)
    rows = ([*row, tokenizer.end] for row in ids[:, 1:].tolist())
    return [tokenizer.decode(row[: row.index(tokenizer.end)]) for row in rows]


def _candidates(names: Sequence[str], prompt: str) -> tuple[list[str], list[int]]:
    """A text for every comma-separated synonym, and its class."""
    synonyms = [
        (s.strip(), i) for i, name in enumerate(names) for s in name.split(",") if s.strip()
    ]
    texts = [f"{prompt} {s.replace('_', ' ')}".strip() for s, _ in synonyms]
    return texts, [i for _, i in synonyms]


def fits(task: CaptionPrediction, names: Sequence[str], prompt: str) -> bool:
    tokens = task.tokenizer.encode(_candidates(names, prompt)[0])
    return max(map(len, tokens)) + 2 <= task.tokenizer.limit


def _by_loss(task: CaptionPrediction, memory: Tensor, texts: list[str]) -> Tensor:
    return torch.stack([_scored(task, memory, [text] * len(memory)) for text in texts]).argmin(0)


def _by_tree(task: CaptionPrediction, memory: Tensor, texts: list[str]) -> Tensor:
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
    task: CaptionPrediction,
    pixels: Iterable[np.ndarray],
    labels: np.ndarray,
    names: Sequence[str],
    prompt: str,
) -> dict[str, float]:
    """`pixels` are micro-batches, and `labels` index `names`."""
    texts, classes = _candidates(names, prompt)
    if not fits(task, names, prompt):
        raise ValueError(
            f"the prompt and a label exceed the model's {task.tokenizer.limit} tokens: give a "
            "shorter --prompt"
        )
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
