"""A run's files. docs/training.md describes the format."""

import contextlib
import hashlib
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from torch import Tensor, nn

from ..report import Page
from ..runtime import storage
from . import published, trust

FORMAT_VERSION = 2
PREPARED = "private/preparation.json"
RELEASED = "private/released.json"
PATHS = "private/paths.json"


def weight_file(weights: dict[str, Tensor]) -> bytes:
    storage.write_tensors(buffer := io.BytesIO(), weights)
    return buffer.getvalue()


class RunFolder:
    def __init__(self, path: str | Path, *, secret: bool = False) -> None:
        self.path, self._secret = Path(path).expanduser(), secret
        self._audited: RunFolder | None = None
        self.private = self.path / "private"
        self.features = self.private / "features"
        self.checkpoint = self.private / "checkpoint.safetensors"

    @classmethod
    def unused(cls, method: str) -> "RunFolder":
        paths = (Path("runs", f"{method}-{number}") for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").exists()  # written last

    def check_available(self, resume: bool) -> None:
        if self.finished:
            raise ValueError(
                f"{self.path} holds a finished run, which is never overwritten: choose another "
                "--out"
            )
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, not a folder: choose another --out")
        if (self.private / "lock").exists():
            with self._locked():
                pass
        if self.private.is_dir() and not resume:
            raise ValueError(
                f"{self.path} holds an unfinished run: pass --resume, or another --out"
            )
        if self.path.exists() and not self.private.is_dir() and any(self.path.iterdir()):
            raise ValueError(f"{self.path} is not empty: choose another --out")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            held = filelock.FileLock(self.private / "lock", blocking=False).acquire()
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}") from None
        with held:
            yield

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        self.check_available(resume)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.private.mkdir(mode=0o700, exist_ok=resume)
        except FileExistsError:
            raise ValueError(f"another process is training in {self.path}") from None
        self.private.chmod(0o700)
        with self._locked():
            if self.finished:
                self.check_available(resume)
            for leftover in self.path.rglob(f".*{storage.PARTIAL}"):  # of a killed process
                leftover.unlink()
            yield

    def write(self, name: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        if self._secret:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        secret = self._secret or name.startswith("private/")
        storage.write_atomically(self.path / name, data, 0o600 if secret else 0o644)

    def write_weights(self, weights: dict[str, Any]) -> None:
        with storage.replacing(self.path / "model.safetensors") as file:
            storage.write_tensors(file, weights)

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")

    def keep(self, name: str, content: Any) -> None:
        """Writes JSON under private/, and creates the folders on a node that does not share the
        run's disk."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.private.mkdir(mode=0o700, exist_ok=True)
        self.write_json(name, content)

    def audit(self, name: str) -> "RunFolder":
        """Where an audit of this run keeps its files."""
        self.private.mkdir(mode=0o700, exist_ok=True)
        folder = RunFolder(self.private / name, secret=True)
        folder._audited = self
        return folder

    def page(self, title: str) -> Page:
        """A report page for an audit, which starts with a summary of the audited run."""
        from ..report import runs

        page = Page(title)
        page.text(runs.NOT_FOR_PUBLISHING)
        if run := self._audited:
            settings, metrics = run.read_config(), run.read_json("metrics.json")
            metrics["guarantee"] = published.guarantee(settings, metrics)
            runs.audited(page, published.public(settings), metrics)
        return page

    def write_findings(self, results: dict[str, Any], page: Page) -> dict[str, Any]:
        self.write("report.html", page.html())
        self.write_json("results.json", results)
        return {**results, "report": str(self.path / "report.html")}

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_text(encoding="utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.path / name} is damaged: {error}") from error

    def read_optional_json(self, name: str) -> Any:
        """None if the file does not exist."""
        return self.read_json(name) if (self.path / name).exists() else None

    def write_config(self, settings: dict[str, Any]) -> None:
        home = {"code": str(Path.cwd())} if trust.names_code(settings) else {}
        self.write_json(PATHS, published.withheld(settings) | home)
        self.write_json("config.json", published.public(settings))

    def _machine_record(self) -> Path:
        """Where this machine keeps a finished run's absolute paths. The file is named by the run's
        digest, so it is found after the folder has moved or private/ was deleted."""
        content = b"".join(
            (self.path / name).read_bytes() for name in ("config.json", "metrics.json")
        )
        return storage.state_folder() / "paths" / f"{hashlib.sha256(content).hexdigest()}.json"

    def remember(self) -> None:
        """Notes on this machine that it trains this run, and where a finished one's files lie."""
        trust.record(self.read_config())
        if self.finished and self.read_json(PATHS):
            (record := self._machine_record()).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_atomically(record, (self.path / PATHS).read_bytes(), 0o600)

    def _paths(self) -> dict[str, str]:
        if (self.path / PATHS).exists():
            found = self.read_json(PATHS)
            if not isinstance(found, dict) or not all(isinstance(v, str) for v in found.values()):
                raise ValueError(f"{self.path / PATHS} is damaged: delete it")
            return found
        if self.finished and (record := self._machine_record()).exists():
            return json.loads(record.read_bytes())
        return {}

    def code_folders(self) -> list[Path]:
        """The working directory of the training, if the run imported a model of the user's own."""
        return [Path(folder) for folder in [self._paths().get("code")] if folder]

    def read_config(self) -> dict[str, Any]:
        """config.json, with the absolute paths restored where private/ or this machine has them."""
        try:
            config: dict[str, Any] = self.read_json("config.json")
            newer = config["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.path} is not a run folder: cannot read config.json") from error
        if newer:
            raise ValueError(f"{self.path} was written by a newer privkernels: upgrade to read it")
        saved = {name: value for name, value in config.items() if name not in published.UNSAVED}
        return published.restored(saved, self._paths())

    def read_weights(self, name: str = "model.safetensors") -> dict[str, Tensor]:
        try:
            return safetensors.torch.load_file(self.path / name)
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"cannot load {self.path / name}: {error}") from error

    def load_weights(self, module: nn.Module, name: str = "model.safetensors") -> None:
        try:
            module.load_state_dict(self.read_weights(name))
        except RuntimeError as error:
            raise ValueError(f"cannot load {self.path / name}: {error}") from error
