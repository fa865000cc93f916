"""Writes the two reference pages from the code, while MkDocs builds the site."""

import importlib
import inspect
from typing import Any

from privkernels.cli import COMMANDS
from privkernels.cli.help import Flag, examples, grouped_flags

MODULES = ("privkernels", "privkernels.ops", "privkernels.losses", "privkernels.sklearn")
OTHERS = {
    "privkernels.lightning": ["integrations.lightning.PrivacyCallback"],
    "What load returns": ["deploy.predictor.Predictor", "deploy.writer.Writer"],
    "Settings that several methods share": [
        f"training.config.{name}Config"
        for name in ("Run", "Train", "AnyTask", "Private", "Distillation", "SplitModel", "Vision")
    ],
}


def api() -> str:
    sections = {}
    for module in map(importlib.import_module, MODULES):
        names = (name for name in module.__all__ if not inspect.ismodule(getattr(module, name)))
        sections[module.__name__] = [f"{module.__name__}.{name}" for name in names]
    sections |= {title: [f"privkernels.{path}" for path in own] for title, own in OTHERS.items()}
    return "".join(
        f"\n## {title}\n\n" + "".join(f"::: {path}\n" for path in paths)
        for title, paths in sections.items()
    )


def _row(flag: Flag) -> str:
    cells = f"`{flag.name} {flag.value}`", flag.default and f"`{flag.default}`", flag.description
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def commands() -> str:
    text = ""
    for name, command in COMMANDS.items():
        lines = "\n".join(examples(name))
        text += f"\n## {name}\n\n{inspect.getdoc(command)}\n\n```sh\n{lines}\n```\n"
        for title, flags in grouped_flags(command).items():
            text += f"\n| {title} | default | meaning |\n| --- | --- | --- |\n"
            text += "".join(map(_row, flags))
    return text


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    generate = {"api.md": api, "commands.md": commands}.get(page.file.src_uri)
    return markdown + generate() if generate else markdown
