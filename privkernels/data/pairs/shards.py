"""WebDataset shards: tar files in which KEY.jpg lies beside KEY.txt or KEY.json."""

import bisect
import contextlib
import functools
import gzip
import hashlib
import itertools
import json
import os
import sys
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from ...runtime import storage
from ...runtime.ranks import Ranks
from .. import pictures, spill
from .indexed import SUMMARY, ImageEntry, Indexed, cleaned, summarise

SUFFIXES = (".tar", ".tar.gz", ".tgz")
LARGEST_MEMBER = 2**28
IMAGE, TEXT, JSON = range(3)
# For each kind of member, its offset and size.
INDEX = np.dtype([("spans", "<i8", (3, 2)), ("summary", SUMMARY)])


def _cache(path: Path) -> Path:
    status = path.stat()
    identity = ascii([2, path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "privkernels" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.index"


@contextlib.contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or not a tar file: {error}") from error


class _Shard:
    index: np.ndarray

    def __init__(self, path: Path) -> None:
        self._path, self._inflated = path, None
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        if zipped:  # gzip has no random access
            with _intact(path), gzip.open(path) as stream:
                inflated = spill.Appender(np.uint8, in_memory=0)
                while content := stream.read(spill.CHUNK):
                    inflated.add(content)
            self._inflated = inflated.finish()

    def find_index(self, workers: int) -> np.ndarray:
        cache = _cache(self._path)
        if cache.exists():
            return storage.load(cache).view(INDEX)
        spans = self._scan()
        self.index = np.zeros(len(spans), INDEX)
        self.index["spans"] = spans
        self.index["summary"] = summarise(self.entry, len(spans), workers)
        try:
            cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.save(self.index.view(np.uint8), cache)
        except OSError as error:
            print(f"{self._path} will be indexed again next time: {error}", file=sys.stderr)
        return self.index

    def _scan(self) -> np.ndarray:
        samples: dict[str, np.ndarray] = {}
        with _intact(self._path), tarfile.open(self._path) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                kinds = {".txt": TEXT, ".json": JSON} | dict.fromkeys(pictures.SUFFIXES, IMAGE)
                kind = kinds.get(name.suffix.lower())
                if kind is None or not member.isfile() or pictures.hidden(name):
                    continue
                if member.size > LARGEST_MEMBER:
                    raise ValueError(f"{self._path}: {name} claims more than the limit of 256 MB")
                key, _, field = name.name.partition(".")
                spans = samples.setdefault(str(name.parent / key), np.zeros((3, 2), np.int64))
                # KEY.jpg goes before KEY.depth.png.
                if not spans[kind, 0] or "." not in field:
                    spans[kind] = member.offset_data, member.size
            # tarfile takes a cut or damaged header for the end.
            if self._read(archive.offset, 512) != bytes(512):
                raise tarfile.ReadError("it ends early")
        kept = [spans for spans in samples.values() if spans[IMAGE, 0]]
        if skipped := len(samples) - len(kept):
            print(f"{self._path}: left out {skipped} texts that have no image", file=sys.stderr)
        return np.array(kept, np.int64).reshape(-1, 3, 2)

    def _read(self, offset: int, size: int) -> bytes:
        if self._inflated is not None:
            return self._inflated[offset : offset + size].tobytes()
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def entry(self, number: int) -> ImageEntry:
        (offset, size), text, fields = self.index["spans"][number].tolist()
        header = self._read(offset - 512, 512 + size)
        name = f"{self._path.name}/{header[:100].rstrip(bytes(1)).decode(errors='replace')}"
        try:
            captions = cleaned(json.loads(self._read(*fields))) if fields[1] else []
            captions = captions or cleaned(self._read(*text).decode("utf-8-sig").splitlines())
        except (ValueError, RecursionError):  # reported as an image without a caption
            captions = []
        return ImageEntry(name, header[512:], captions)


def read(paths: list[Path], workers: int, ranks: Ranks) -> Indexed:
    shards = [_Shard(path) for path in paths]
    ranks.require_same({"shards": [(path.name, path.stat().st_size) for path in paths]})
    indices = ranks.share([functools.partial(shard.find_index, workers) for shard in shards])
    for shard, index in zip(shards, indices, strict=True):
        shard.index = index
    firsts = list(itertools.accumulate((len(shard.index) for shard in shards), initial=0))

    def entry(number: int) -> ImageEntry:
        shard = bisect.bisect(firsts, number) - 1
        return shards[shard].entry(number - firsts[shard])

    return Indexed.of(entry, np.concatenate([s.index["summary"] for s in shards]), paths[0])
