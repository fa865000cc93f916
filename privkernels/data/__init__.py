"""Reads labelled data. Nothing here computes a statistic of the features."""

from pathlib import Path

from . import arrays, binary, folders, text
from .examples import Examples, Splits

BUILT_IN = {"digits": arrays.digits}


def read(source: str, *, image_size: int, label: str, text_column: str | None) -> Splits:
    """A built-in name or a path -> its training examples, and its test examples if it has any."""
    if source in BUILT_IN:
        return BUILT_IN[source](), None
    path = Path(source).expanduser()
    if not path.exists():
        raise ValueError(f"{source} is neither a path nor built-in data ({', '.join(BUILT_IN)})")
    if path.is_dir():
        return (
            binary.idx_folder(path) or binary.cifar_folder(path) or folders.read(path, image_size)
        )
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return arrays.npz(path)
    if suffix == ".bin":
        return binary.cifar([path]), None
    if suffix in (".tsv", ".csv", ".txt"):
        return text.read(path, label, text_column), None
    raise ValueError(
        f"cannot read {source}: give an .npz file, a CSV or TSV file of texts, or a folder of "
        "images, IDX files or CIFAR's .bin files"
    )


__all__ = ["BUILT_IN", "Examples", "Splits", "read"]
