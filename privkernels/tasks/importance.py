"""How much each column of a table moves a model's answers.

The rows are made up from the manifest, so this follows from what is published and costs no privacy.
"""

from collections.abc import Callable

import numpy as np

from ..data.manifest import Manifest
from ..data.tables import features

MOST_ROWS, MOST_WORK = 256, 2**27  # the latter in features that the model is given


def of_columns(answers: Callable[[np.ndarray], np.ndarray], manifest: Manifest) -> dict[str, float]:
    """Each column's share of the change in the answers when it alone takes another row's value,
    the largest first."""
    width, columns = features.total_width(manifest), len(features.used(manifest))
    rows = int(np.clip(MOST_WORK // (width * columns), 2, MOST_ROWS))
    x, parts = features.made_up(manifest, rows, np.random.default_rng(0))
    usual, changes = answers(x), {}
    for name, places in parts.items():
        x[:, places] = np.roll(own := x[:, places].copy(), 1, 0)
        changes[name] = float(np.nan_to_num(abs(answers(x) - usual), posinf=0).mean())
        x[:, places] = own
    total = sum(changes.values()) or 1
    return {name: changes[name] / total for name in sorted(changes, key=lambda k: -changes[k])}
