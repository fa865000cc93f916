"""A table's cells as a vector, by rules that are fixed or declared and never fitted."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .rows import normal

Value = float | str | None
BUCKETS = 1024  # shared by the categories and words of all columns
# A number's scale is unknown, so it is shown at several resolutions of its logarithm.
FREQUENCIES = np.array([1.0, 2.5, 6.0, 15.0])
AMPLITUDES = np.array([0.6, 0.6, 0.4, 0.15])
RULES = '"auto", "category", "text", "ignore", {"range": [LOW, HIGH]} or {"categories": [...]}'


def _valid(rule: Any) -> bool:
    match rule:
        case "auto" | "category" | "text" | "ignore":
            return True
        case {"range": [int() | float() as low, int() | float() as high]}:
            return len(rule) == 1 and -1e300 < low < high < 1e300
        case {"categories": [_, *_] as names}:
            return len(rule) == 1 and all(isinstance(name, str | int | float) for name in names)
    return False


def read_schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the schema {path}: {error}") from error
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must be a JSON object with a rule for each column that it names")
    for name, rule in schema.items():
        if not _valid(rule):
            raise ValueError(f"{path}: the rule for {name} must be {RULES}")
    return {normal(name): rule for name, rule in schema.items()}


def _numbers(x: np.ndarray) -> np.ndarray:
    """Odd in x, and zero at zero, so that a sparse row stays sparse."""
    size, sign = np.abs(x)[:, None], np.sign(x)[:, None]
    phases = np.log(np.maximum(size, 1e-30)) * FREQUENCIES
    waves = np.hstack([np.sin(phases), np.cos(phases)]) * np.tile(AMPLITUDES, 2)
    return sign * np.hstack([np.tanh(size), np.log1p(np.log1p(size)), waves])


@functools.lru_cache(maxsize=2**16)
def _bucket(column: str, token: str) -> tuple[int, int]:
    digest = hashlib.blake2b(f"{column}\0{token}".encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest[:3]) % BUCKETS, digest[3] % 2 * 2 - 1


def _tokens(value: float | str, rule: Any) -> list[str]:
    text = value if isinstance(value, str) else f"{value:.17g}"
    words = [] if rule == "category" else re.findall(r"\w+", text)
    # Twice, so that two categories seldom share both buckets.
    return words + ([f"={text}", f"=={text}"] if len(words) < 4 else [])


def encode(rules: Mapping[str, Any], columns: Sequence[Sequence[Value]]) -> np.ndarray:
    """Each column's block with a flag for missing cells, and then the hashed buckets."""
    blocks, hashed = [], np.zeros((len(columns[0]), BUCKETS), np.float32)
    for (name, rule), values in zip(rules.items(), columns, strict=True):
        numbers = np.array([v if isinstance(v, float) else math.nan for v in values])
        blocks.append(np.array([[v is None] for v in values]))
        match rule:
            case {"categories": known}:
                blocks.append(np.array([[v == k for k in known] for v in values]))
                continue
            case {"range": [low, high]}:
                share = (numbers.clip(low, high) - low) / (high - low)
                blocks.append(np.nan_to_num(6 * share - 3)[:, None])
            case "auto":
                blocks.append(_numbers(np.nan_to_num(numbers)))
        for row, value in enumerate(values):
            if isinstance(value, str) or (value is not None and rule in ("category", "text")):
                tokens = _tokens(value, rule)
                for token in tokens:
                    bucket, sign = _bucket(name, token)
                    hashed[row, bucket] += 2 * sign / math.sqrt(len(tokens))
    return np.hstack([*blocks, hashed], dtype=np.float16, casting="unsafe") + np.float16(0)
