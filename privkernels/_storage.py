"""Nested state in one safetensors file, with its structure as JSON: loading runs no code."""

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

Target = str | os.PathLike[str] | IO[bytes]
FORMAT_VERSION = 1
PARTIAL = ".partial"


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


def _checksum(tensors: Mapping[str, torch.Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def save(state: Any, target: Target) -> None:
    import safetensors.torch

    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            name, tensor = str(len(tensors)), torch.as_tensor(value).detach()
            tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor" if isinstance(value, torch.Tensor) else "array": name}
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
    tensors["checksum"] = torch.tensor([_checksum(tensors)], device="cpu")
    content = safetensors.torch.save(tensors)
    if isinstance(target, str | os.PathLike):
        write_atomically(Path(target), content, mode=0o600)
    else:
        target.write(content)


def load(source: Target) -> Any:
    import safetensors.torch

    content = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source.read()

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
        tensors = safetensors.torch.load(content)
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
