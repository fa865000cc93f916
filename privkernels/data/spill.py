"""Arrays that move to an unnamed temporary file when they are large, so that data streams."""

import functools
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from .lazy import Lazy

IN_MEMORY = 2**28  # bytes of one array
CHUNK = 2**24
SMALLEST_WRITE = 2**18
LIMIT = 10**12
MOST_INFLATION = 200  # of a compressed file


def check_size(size: int, where: object) -> None:
    if size > LIMIT:
        raise ValueError(f"{where} claims {size / 1e12:.3g} TB, over the limit of 1 TB")
    folder = tempfile.gettempdir()
    if size > IN_MEMORY and size > (free := shutil.disk_usage(folder).free):
        raise ValueError(
            f"{where} claims {size / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free: "
            "set TMPDIR to a folder with more room"
        )


@functools.cache
def most_memory() -> int:
    return psutil.virtual_memory().total // 2


def check_fits(size: int, where: object) -> None:
    """Refuses data that has to stay in memory and would take over half of it."""
    if size > most_memory():
        raise ValueError(f"{where} claims {size / 1e9:.0f} GB, over half of this machine's memory")


def check_unpacked(size: int, path: Path, always_allowed: int = 2**24) -> None:
    """Refuses a compressed file that unpacks to an implausible multiple of its size."""
    if size > always_allowed and size > MOST_INFLATION * path.stat().st_size:
        remedy = "unpack it first" if path.suffix.lower() in (".zip", ".gz") else "save it as CSV"
        raise ValueError(
            f"{path} unpacks to over the limit of {MOST_INFLATION} times its size: {remedy}"
        )


def no_room(error: OSError) -> OSError:
    return OSError(
        f"cannot hold the data in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a "
        "folder with more room"
    )


def chunks(array: Any) -> Iterator[slice]:
    rows = max(1, CHUNK // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (slice(start, start + rows) for start in range(0, len(array), rows))


class Appender:
    def __init__(self, dtype: Any, in_memory: int | None = None) -> None:
        self._most = IN_MEMORY if in_memory is None else in_memory
        self.dtype, self.size = np.dtype(dtype), 0
        self._pending = bytearray()
        self._file: IO[bytes] | None = None

    def add(self, values: np.ndarray | bytes) -> None:
        if isinstance(values, bytes):
            content = memoryview(values)
        else:
            content = np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data
        self.size += len(content)
        large = self.size > self._most
        if large and len(self._pending) + len(content) >= min(SMALLEST_WRITE, self._most):
            self._flush(content)
        else:
            self._pending += content

    def _flush(self, more: bytes | memoryview = b"") -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.writelines([self._pending, more])
            self._file.flush()
        except OSError as error:
            raise no_room(error) from error
        self._pending = bytearray()

    def finish(self, shape: Sequence[int] = (-1,)) -> np.ndarray:
        if self._file is None:
            return np.frombuffer(self._pending, self.dtype).reshape(shape)
        self._flush()
        with self._file:
            return np.asarray(np.memmap(self._file, self.dtype)).reshape(shape)


def gather(parts: Iterable[Any], dtype: Any, shape: Sequence[int]) -> np.ndarray:
    """Concatenates arrays or bytes into one array, which is on disk if it is large."""
    appender = Appender(dtype)
    check_size(math.prod(shape) * appender.dtype.itemsize, "the data")
    for part in parts:
        appender.add(part)
    return appender.finish(shape)


def read(file: IO[bytes], dtype: Any, shape: Sequence[int], where: object) -> np.ndarray:
    """The rest of the file, which must be just this array."""
    appender = Appender(dtype)
    check_size(size := math.prod(shape) * appender.dtype.itemsize, where)
    while appender.size <= size and (content := file.read(CHUNK)):
        appender.add(content)
    if appender.size != size:
        raise ValueError(f"{where} is damaged: its header claims shape {shape}, unlike its length")
    return appender.finish(shape)


def take(array: Any, rows: np.ndarray) -> Any:
    if isinstance(array, Texts):
        return array[rows]
    if isinstance(array, Lazy):
        return array.subset(rows)
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    if len(rows) * array[:1].nbytes <= IN_MEMORY:
        return array[rows]
    selection = np.broadcast_to(array[0], (len(rows), *array.shape[1:]))
    return gather((array[rows[part]] for part in chunks(selection)), array.dtype, selection.shape)


def concatenate(arrays: Sequence[Any]) -> Any:
    if isinstance(arrays[0], Texts):
        return Texts(text for texts in arrays for text in texts)
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return gather((a[part] for a in arrays for part in chunks(a)), arrays[0].dtype, shape)


class Texts:
    """Strings that act like a one-dimensional array."""

    dtype, ndim = np.dtype(object), 1

    def __init__(self, texts: Iterable[str]) -> None:
        content, ends = Appender(np.uint8), Appender(np.int64)
        ends.add(np.zeros(1))
        for text in texts:
            content.add(text.encode(errors="surrogatepass"))
            ends.add(np.array([content.size]))
        self._content, bounds = content.finish(), ends.finish()
        self._starts, self._ends = bounds[:-1], bounds[1:]

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, rows: Any) -> Any:
        starts, ends = self._starts[rows], self._ends[rows]
        if not np.ndim(starts):
            return self._content[starts:ends].tobytes().decode(errors="surrogatepass")
        chosen = Texts(())
        chosen._content, chosen._starts, chosen._ends = self._content, starts, ends
        return chosen

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))
