"""Writes the two reference pages from the code, while MkDocs builds the site."""

import dataclasses
import importlib
import inspect
from typing import Any, Literal, get_args, get_origin, get_type_hints

import griffe

from privkernels.cli import COMMANDS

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


def _row(package: Any, kind: type, field: dataclasses.Field) -> str:
    hint = get_type_hints(kind, include_extras=True)[field.name]
    member = package[f"{kind.__module__}.{kind.__name__}".removeprefix("privkernels.")][field.name]
    words = " ".join(member.docstring.value.split()).replace("|", "\\|")
    kinds = hint, *get_args(hint)
    if choices := [c for own in kinds if get_origin(own) is Literal for c in get_args(own)]:
        words += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    flag = field.name.upper() if "Positional" in repr(hint) else f"--{field.name.replace('_', '-')}"
    unset = field.default in (dataclasses.MISSING, None, ()) or field.default is False
    return f"| `{flag}` | {'' if unset else f'`{field.default}`'} | {words} |\n"


def commands() -> str:
    package, text = griffe.load("privkernels"), ""
    for name, kind in COMMANDS.items():
        text += f"\n## {name}\n\n{inspect.getdoc(kind)}\n\n"
        if rows := [_row(package, kind, field) for field in dataclasses.fields(kind)]:
            text += "| argument | default | meaning |\n| --- | --- | --- |\n" + "".join(rows)
    return text


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    generate = {"api.md": api, "commands.md": commands}.get(page.file.src_uri)
    return markdown + generate() if generate else markdown
