"""Drafts a manifest."""

import json
import sys
from pathlib import Path
from typing import Any

from ..data import reading
from ..data.manifest import ONLY_TEXT
from ..data.source import Options
from ..dp.mechanism.statistics import NoisedStatistics
from ..dp.preparation import gaussian_mu
from ..methods import PlainConfig
from ..ops.noise import NoiseStream
from ..runtime import storage
from ..training.labelled import manifest_of
from ..training.preparation import FOR_THE_COUNT


def describe(
    data: str | Path,
    out: str | Path | None = None,
    *,
    epsilon: float | None = None,
    delta: float = 1e-5,
    label: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Drafts a manifest for the data's owner to review, complete and pass as `schema`.

    Args:
        data: The file or folder.
        out: A file to write it to.
        epsilon: Also learn the size, classes, types, ranges and categories with this budget. The
            manifest records the cost, and every run on it includes that. Without it, only the
            header is used.
        delta: That budget's δ.
        label: The column of labels.
        **settings: The task, unit, schema and file format, as for a training run.

    Returns:
        The manifest.

    Raises:
        ValueError: The data cannot be read, or `out` exists.
    """
    if not 0 < (1 if epsilon is None else epsilon) <= 1e6 or not 1e-20 < delta < 1:
        raise ValueError(
            "epsilon must be positive and at most 1,000,000, and delta between 1e-20 and 1"
        )
    path = out and storage.new_file(out, "")
    manifest = manifest_of(PlainConfig(label=label or PlainConfig.label, **settings))
    options = Options(training=True, strict=True)
    if label or epsilon:
        source = reading.read(str(data), manifest, options)[0]
    else:
        source = reading.read_unlabelled(str(data), manifest, options)
    manifest = source.declared
    if epsilon:
        if manifest.spent:
            raise ValueError(
                "the schema has been learnt from the data already: train on it, or leave out "
                "--epsilon"
            )
        rare, stream = delta / 100, NoiseStream()
        mu = gaussian_mu(epsilon, delta - rare)
        if not manifest.size:
            counting = NoisedStatistics(mu * FOR_THE_COUNT**0.5, 0, stream)
            manifest = source.with_size(manifest, counting, 1)
        rest = NoisedStatistics(mu * (1 - FOR_THE_COUNT) ** 0.5, rare, stream)
        manifest = source.learn(manifest, rest, spare=lambda: 2)
        source.warn(manifest)
        spent = {"epsilon": epsilon, "mu": mu, "delta": rare, "unit": manifest.unit}
        manifest = manifest.but(spent=spent)
    else:
        print(
            "This draft uses only the header. Fill in what you know without looking at the "
            "records; a private run learns the rest with noise.",
            file=sys.stderr,
        )
    rules = {name: "auto" if rule == ONLY_TEXT else rule for name, rule in manifest.columns.items()}
    content = manifest.but(columns=rules).content()
    if path:
        storage.write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False).encode())
    return content
