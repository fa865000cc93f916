"""Arrays, NumPy archives, and scikit-learn's digits."""

import contextlib
import zipfile
import zlib
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from . import spill, wording
from .labels import Labels
from .lazy import Lazy, sparse_digests
from .source import Arrays, Sources
from .tables.cells import Cells
from .tables.table import typed

CHANNELS = (1, 3, 4, 2)


def as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return values.toarray() if sparse.issparse(values) else np.asarray(values)


def _converted(x: np.ndarray, dtype: Any) -> np.ndarray:
    if x.dtype == dtype and x.flags.c_contiguous and x.flags.writeable:
        return x
    scale = np.uint8(255 if x.dtype == bool and x.ndim == 4 else 1)
    with np.errstate(over="ignore"):
        return spill.gather((x[part] * scale for part in spill.chunks(x)), dtype, x.shape)


def _refuse_mixed(items: Sequence[Any], where: object) -> None:
    """Refuses a list whose items differ in kind, since NumPy would convert all of them to suit the
    odd one."""

    def kind(item: Any) -> str:
        if isinstance(item, str):
            return "a text"
        is_image = getattr(item, "ndim", 0) > 1
        return "floats" if is_image and "float" in str(item.dtype) else "numbers"

    first = kind(items[0])
    for row, item in enumerate(items):
        is_gap = item is None or (isinstance(item, float) and np.isnan(item))
        if kind(item) != first and not is_gap:
            raise ValueError(
                f"{where}: item {row} of x is {kind(item)}, but the first is {first}. Give all "
                "items the same type"
            )


def _sparse(x: Any, where: object) -> Lazy:
    """SciPy's matrices stay sparse, and are made dense a batch at a time."""
    if x.ndim != 2 or 0 in x.shape or x.dtype.kind not in "biuf":
        raise ValueError(f"{where}: a sparse x must be rows of numbers, not {x.dtype} {x.shape}")
    with np.errstate(over="ignore"):
        matrix = sparse.csr_array(x, dtype=np.float32, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if len(bad := np.flatnonzero(~np.isfinite(matrix.data))):
        row = matrix.indptr.searchsorted(bad[0], "right") - 1
        raise ValueError(f"{where}: row {row} of x has a NaN or an infinity")
    digests = sparse_digests(matrix.indptr, matrix.indices, matrix.data)
    return Lazy(lambda rows, _: matrix[rows].toarray(), x.shape[1:], matrix.dtype, digests)


def as_inputs(x: Any, where: object) -> Any:
    """Checks an array of any source, and puts images' channels first."""
    if isinstance(x, spill.Texts | Lazy):
        return x
    if sparse.issparse(x):
        return _sparse(x, where)
    if isinstance(x, list | tuple) and x:
        _refuse_mixed(x, where)
        x = np.array(x, object) if isinstance(x[0], str) else x
    if not (x := as_array(x)).ndim or 0 in x.shape:
        raise ValueError(f"{where} holds no examples")
    if x.ndim == 1 and x.dtype.kind in "UO":
        return spill.Texts(map(str, x))
    if x.dtype.kind not in "biuf" or x.ndim > 4:
        raise ValueError(
            f"{where}: x must be numbers in at most four dimensions, not {x.dtype} {x.shape}"
        )
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[1] not in CHANNELS and x.shape[3] in CHANNELS:
        x = x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.dtype.kind in "biu":
        if x.min() < 0 or x.max() > 255:
            raise ValueError(f"{where}: integer images must lie in 0 to 255; give others as floats")
        return _converted(x, np.uint8)
    x = _converted(x, np.float32)
    finite = [np.isfinite(x[part]).all(tuple(range(1, x.ndim))) for part in spill.chunks(x)]
    bad = np.flatnonzero(~np.concatenate(finite))
    if len(bad):
        raise ValueError(
            f"{where}: row {bad[0]} of x has a NaN or an infinity ({len(bad)} rows in all). Fill "
            "these in, or remove the rows"
        )
    return x


def _as_labels(y: Any) -> tuple[np.ndarray, bool]:
    """The labels as an array, and whether they mix texts and numbers. A None among numbers leaves
    them numbers."""
    if (found := as_array(y)).dtype.kind not in "OU":
        return found, False
    cells = np.asarray(y, object).ravel()
    numbers = [isinstance(cell, Real) for cell in cells if cell is not None and str(cell) != "nan"]
    if numbers and all(numbers):
        return found.astype(np.float64), False
    return found, any(numbers)


def from_arrays(x: Any, y: Any, where: object, ids: Any = None) -> Arrays:
    """Without `y`, the examples have no labels."""
    x, labels, mixed = as_inputs(x, where), None, False
    if y is not None:
        y, mixed = _as_labels(y)
        if y.ndim not in (1, 2) or len(x) != len(y) or not y.size:
            raise ValueError(
                f"{where}: x {x.shape} and y {y.shape} must have one row and one label per example"
            )
        kind = {"f": np.float64, **dict.fromkeys("biu", np.int64)}.get(y.dtype.kind, str)
        labels = Labels.of(y.astype(kind), str(where))
    if ids is not None and (np.ndim(ids := as_array(ids)) != 1 or len(ids) != len(x)):
        raise ValueError(f"{where} has {len(x)} rows, but its units have shape {ids.shape}")
    cells = None if ids is None else Cells(typed(ids.tolist()))
    return Arrays(where=str(where), x=x, labels=labels, ids=cells, mixed_labels=mixed)


def digits() -> Arrays:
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


def _stem(name: str) -> str:
    return name.removesuffix("_train").removesuffix("_test")


def npz(path: Path, labelled: bool, unit: str | None) -> Sources:
    """Reads an .npz file. `unit` names its array of people's ids."""
    unit = unit.lower() if unit and labelled else None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            wanted = {
                f"{name}{part}" for name in ("x", "y", unit) for part in ("", "_train", "_test")
            }
            others = [name for name in members if wording.may_name_people(_stem(name))]
            arrays = {name: _array(archive, members[name]) for name in wanted & members.keys()}
            for name in others:
                with contextlib.suppress(ValueError):  # pickled
                    arrays[name] = _array(archive, members[name])
            with contextlib.suppress(KeyError, ValueError):  # absent, or pickled
                arrays["names"] = _array(archive, members["class_names"]).ravel().astype(str)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise ValueError(f"cannot read {path} as an .npz file: {error}") from error

    def pair(part: str) -> Arrays:
        if f"x{part}" not in arrays or (labelled and f"y{part}" not in arrays):
            raise ValueError(
                f"{path} must hold x and y, or x_train, y_train, x_test and y_test, "
                f"but it has {', '.join(members) or 'nothing'}"
            )
        y, ids = arrays[f"y{part}"] if labelled else None, arrays.get(f"{unit}{part}")
        source = from_arrays(arrays[f"x{part}"], y, path, ids)
        source.names = [*map(str, arrays.get("names", ()))]
        source.id_columns = {
            _stem(name): Cells(typed(arrays[name].tolist()))
            for name in sorted(arrays.keys() & others)
            if name == _stem(name) + part and arrays[name].shape == (len(source),)
        }
        return source

    has_test = bool({"x_test", "y_test"} & arrays.keys())
    return pair("_train" if "x_train" in arrays else ""), pair("_test") if has_test else None
