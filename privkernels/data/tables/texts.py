"""Arrow's arrays of texts, with results in NumPy."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def once_each(function: Callable[[str], float], texts: pa.Array) -> np.ndarray:
    """Applies `function` to every text, with one call for each distinct one."""
    encoded = texts.dictionary_encode()
    results = np.array([*map(function, encoded.dictionary.to_pylist())], float)
    return results[encoded.indices.to_numpy()]
