"""NumPy archives, and scikit-learn's digits."""

import contextlib
import zipfile
import zlib
from pathlib import Path

import numpy as np

from . import spill
from .examples import Examples, Splits, from_arrays


def digits() -> Examples:
    from sklearn.datasets import load_digits

    found = load_digits()
    return from_arrays(found.images / 4 - 1, found.target, "digits")  # pixels run from 0 to 16


def _array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{member} holds pickled objects, which are never read")
        array = spill.read(file, dtype, shape[::-1] if by_columns else shape, member)
        return array.T if by_columns else array


def npz(path: Path, labelled: bool) -> Splits:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            wanted = {"x", "y", "x_train", "y_train", "x_test", "y_test"} & members.keys()
            arrays = {name: _array(archive, members[name]) for name in wanted}
            with contextlib.suppress(KeyError, ValueError):  # absent, or pickled
                arrays["names"] = _array(archive, members["class_names"]).ravel().astype(str)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise ValueError(f"cannot read {path} as an .npz file: {error}") from error

    def pair(suffix: str) -> Examples:
        if not labelled and f"x{suffix}" in arrays:
            arrays[f"y{suffix}"] = np.zeros(arrays[f"x{suffix}"].shape[:1], np.int64)
        if not {f"x{suffix}", f"y{suffix}"} <= arrays.keys():
            raise ValueError(
                f"{path} must hold x and y, or x_train, y_train, x_test and y_test, "
                f"but it has {', '.join(members) or 'nothing'}"
            )
        examples = from_arrays(arrays[f"x{suffix}"], arrays[f"y{suffix}"], path)
        examples.names = dict(enumerate(map(str, arrays.get("names", ()))))
        return examples

    has_test = bool({"x_test", "y_test"} & arrays.keys())
    return pair("_train" if "x_train" in arrays else ""), pair("_test") if has_test else None
