"""Shadow models' outputs, trained on demand and kept."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...runtime import storage

# (number, rows to train on) -> every record's confidence, and the rows that it really trained on
Trainer = Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]]


def shadow_outputs(
    train: Trainer, records: int, count: int, cache: Path | None, identity: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Confidences and memberships, each [count, records].

    Models come in pairs that train on opposite halves, so every record is inside for half of them.
    `identity` holds all that the models depend on, and names their files.
    """
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    outputs, inside = np.empty((count, records)), np.zeros((count, records), bool)
    for number in tqdm(range(count), "shadow models", disable=None):
        path = cache / f"{digest}-{number}.safetensors" if cache else None
        if path and path.exists():
            outputs[number], rows = storage.load(path)
        else:
            halves = np.array_split(np.random.default_rng(number // 2).permutation(records), 2)
            outputs[number], rows = train(number, halves[number % 2])
            if path:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                storage.save([outputs[number], rows], path)
        inside[number, rows] = True
    return outputs, inside
