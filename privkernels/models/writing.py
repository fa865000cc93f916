"""Sampling from a language model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from .language import context, tokens_that_fit

AT_ONCE = 32  # prompts


def _batches(lengths: list[int], new: int, limit: int | None, tokens: int) -> list[list[int]]:
    """Groups prompts of similar length. One that is near the model's limit goes alone, or it would
    cut the others' answers short."""
    batches, room = list[list[int]](), 0
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        if not room:
            width = lengths[place] + new
            room = 1 if limit and width > limit else min(AT_ONCE, max(1, tokens // width))
            batches.append([])
        batches[-1].append(place)
        room -= 1
    return batches


def write(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
) -> list[str]:
    """Continues each prompt, greedily at temperature 0 and otherwise by sampling from all
    tokens."""
    own = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(() if own is None else np.ravel(own).tolist())]
    sampling = {"temperature": float(temperature), "top_k": 0, "top_p": 1.0} if temperature else {}
    limit, tokens = context(model.config), tokens_that_fit(model, model.device)
    batches, texts = _batches([*map(len, prompts)], max_new_tokens, limit, tokens), {}
    model.eval()
    for places in tqdm(batches, desc="writing", leave=False, disable=None):
        width = len(prompts[places[0]])
        padded = [[-1] * (width - len(prompts[i])) + prompts[i] for i in places]
        ids = torch.tensor(padded, device=model.device)
        written = model.generate(
            input_ids=ids.where(ids >= 0, ends[0]),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=min(max_new_tokens, limit - width) if limit else max_new_tokens,
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,  # it would count the padding
            eos_token_id=ends,
            pad_token_id=ends[0],
            **sampling,
        )
        for place, row in zip(places, written[:, width:].tolist(), strict=True):
            length = next((i for i, token in enumerate(row) if token in ends), len(row))
            texts[place] = tokenizer.decode(row[:length], skip_special_tokens=True)
    return [texts[place] for place in range(len(prompts))]
