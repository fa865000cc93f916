"""Nested state in one safetensors file, with its structure as JSON: loading runs no code."""

import contextlib
import functools
import io
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

Target = str | os.PathLike[str] | IO[bytes]
FORMAT_VERSION = 1
PARTIAL = ".partial"


def state_folder() -> Path:
    """For what this machine remembers of its runs."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "privkernels")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[IO[bytes]]:
    """A reader sees the old file or the new one, never a part."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL}")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def new_file(chosen: str | Path | None, usual: str) -> Path:
    """A place for a result that overwrites nothing."""
    if chosen is None:
        numbered = (Path(usual).with_stem(f"{Path(usual).stem}-{n}") for n in itertools.count(2))
        return next(path for path in itertools.chain([Path(usual)], numbered) if not path.exists())
    if (path := Path(chosen).expanduser()).exists():
        raise ValueError(f"{path} exists: choose another --out")
    if not path.parent.is_dir():
        raise ValueError(f"{path.parent} is not a folder")
    return path


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as file:
        file.write(content)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is fetched when its turn comes, so that a large state is never whole."""

    shape: torch.Size
    dtype: torch.dtype
    fetch: Callable[[], torch.Tensor]


def _bytes(tensor: torch.Tensor | LazyTensor) -> memoryview:
    tensor = tensor.fetch() if isinstance(tensor, LazyTensor) else tensor
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _checksum(tensors: Mapping[str, torch.Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(_bytes(tensors[name]), total)
    return total


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    import safetensors.torch

    content = safetensors.torch.save({"": torch.zeros(1, dtype=dtype, device="cpu")})
    return str(safetensors.deserialize(content)[0][1]["dtype"])


def write_tensors(
    file: IO[bytes], tensors: Mapping[str, torch.Tensor | LazyTensor], *, checksum: bool = False
) -> None:
    """A safetensors file, a tensor at a time. The library's own writer needs them all at once."""
    total = torch.zeros(1, dtype=torch.int64, device="cpu")
    listed = {**tensors, "checksum": total} if checksum else tensors
    header: dict[str, Any] = {}
    end = 0
    # The widest types come first, which keeps every tensor aligned.
    for name in sorted(listed, key=lambda name: (-listed[name].dtype.itemsize, name)):
        shape, dtype = listed[name].shape, listed[name].dtype
        start, end = end, end + shape.numel() * dtype.itemsize
        header[name] = {"dtype": _dtype_name(dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    base = file.write(len(text).to_bytes(8, "little") + text)
    for name in [*sorted(tensors), *["checksum"] * checksum]:
        file.seek(base + header[name]["data_offsets"][0])
        file.write(content := _bytes(listed[name]))
        if checksum:
            total[0] = zlib.crc32(content, int(total))


def save(state: Any, target: Target) -> None:
    tensors: dict[str, torch.Tensor | LazyTensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor | LazyTensor | np.ndarray):
            name, array = str(len(tensors)), isinstance(value, np.ndarray)
            tensors[name] = torch.as_tensor(value) if array else value  # type: ignore[assignment]
            return {"array" if array else "tensor": name}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [*map(encode, value)]}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(
            "a checkpoint holds tensors, numbers, strings and containers of them, "
            f"not a {type(value).__name__}"
        )

    layout = json.dumps({"format_version": FORMAT_VERSION, "state": encode(state)})
    tensors["layout"] = torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)
    if isinstance(target, str | os.PathLike):
        with replacing(Path(target), 0o600) as file:
            write_tensors(file, tensors, checksum=True)
    else:  # which may not be able to seek
        write_tensors(buffer := io.BytesIO(), tensors, checksum=True)
        target.write(buffer.getbuffer())


def load(source: Target, *, mapped: bool = False) -> Any:
    """With `mapped`, a path's tensors are views of the file, which is read as they are used."""
    import safetensors.torch

    def read() -> dict[str, torch.Tensor]:
        if not isinstance(source, str | os.PathLike):
            return safetensors.torch.load(source.read())
        if mapped:
            return safetensors.torch.load_file(source)
        return safetensors.torch.load(Path(source).read_bytes())

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, inner),) = value.items()
        if kind in ("tensor", "array"):
            return tensors[inner] if kind == "tensor" else tensors[inner].numpy()
        if kind == "dict":
            return {decode(key): decode(item) for key, item in inner}
        return {"list": list, "tuple": tuple}[kind](map(decode, inner))

    try:
        tensors = read()
        if "checksum" in tensors and tensors.pop("checksum").item() != _checksum(tensors):
            raise ValueError("wrong checksum")
        layout = json.loads(tensors["layout"].numpy().tobytes())
        if layout["format_version"] <= FORMAT_VERSION:
            return decode(layout["state"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{source} is damaged or not a privkernels checkpoint (pickled files are never read)"
        ) from error
    raise ValueError(f"{source} was written by a newer privkernels: upgrade to read it")
