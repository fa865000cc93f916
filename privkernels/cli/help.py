"""The text of --help, built from a command's dataclass. The command reference uses it too."""

import argparse
import dataclasses
import inspect
from typing import Annotated, Literal, NamedTuple, get_args, get_origin, get_type_hints

import docstring_parser

from .examples import EXAMPLES

MAIN, OWN = "main options", "options of this command"
# The groups and their flags, in the order shown. A flag that is not listed here goes under OWN.
GROUPS = {
    MAIN: "data label unit epsilon model teacher epochs out",
    OWN: "",
    "privacy": "delta noise_multiplier max_grad_norm rows_per_unit noise clipping accountant "
    "augmentation_multiplicity public_teacher other_people noise_seed",
    "data": "task test_data test_share validation schema text_column max_tokens images image_size "
    "workers",
    "file format (needed only if an error asks for it)": "columns sheet encoding decimal dates "
    "multiline",
    "pretrained models": "finetune lora_rank quantize pooling resolution feature_cache",
    "training": "batch_size steps lr optimizer momentum weight_decay schedule warmup horizon "
    "average augment class_weights no_calibration seed",
    "hardware": "device bfloat16 micro_batch_size micro_batch_tokens shard",
    "checkpoints and logs": "resume trust_code checkpoint_minutes tensorboard",
}
FEW = 18  # A command with no more flags than this lists them together.
TYPE_NAMES = {int: "INT", float: "NUMBER", str: "TEXT"}
VALUE_NAMES = {
    "PATH": "data test_data schema out images plot queries",
    "FOLDER": "cache feature_cache teacher_cache",
    "COLUMN": "label unit text_column",
    "NAME": "model teacher student sheet encoding device",
    "A,B,C": "columns",
}


class Flag(NamedTuple):
    name: str  # "--epochs", or "RUN" for a positional argument
    value: str  # "INT"; empty for a switch and for a positional argument
    description: str
    default: str  # empty where there is none, or it is chosen at run time


def _descriptions(command: type) -> dict[str, str]:
    """Each field's docstring, from the last class that defines one."""
    return {
        field.arg_name: " ".join((field.description or "").split())
        for base in reversed(command.__mro__)
        if dataclasses.is_dataclass(base)
        for field in docstring_parser.parse_from_object(base).params
    }


def _value(name: str, hint: object) -> str:
    """How to show the flag's value, such as INT or {sgd,adamw}."""
    if type(None) in get_args(hint):
        hint = get_args(hint)[0]
    if get_origin(hint) is Literal:
        return "{" + ",".join(map(str, get_args(hint))) + "}"
    if get_origin(hint) is tuple:
        return _value(name, get_args(hint)[0]) + " ..."
    named = [value for value, names in VALUE_NAMES.items() if name in names.split()]
    return named[0] if named else next((v for kind, v in TYPE_NAMES.items() if kind is hint), "")


def _flags(command: type) -> dict[str, Flag]:
    descriptions, hints = _descriptions(command), get_type_hints(command, include_extras=True)
    flags = {}
    for field in dataclasses.fields(command):
        hint, name = hints[field.name], f"--{field.name.replace('_', '-')}"
        value = _value(field.name, get_args(hint)[0] if get_origin(hint) is Annotated else hint)
        for settings in getattr(hint, "__metadata__", ()):  # those of tyro.conf.arg
            name = ", ".join([name, *(getattr(settings, "aliases", None) or ())])
            if positional := getattr(settings, "metavar", None):
                name, value = positional, ""
        default = field.default
        if isinstance(default, tuple):
            default = " ".join(map(str, default))
        elif default is None or default is False or default is dataclasses.MISSING:
            default = ""
        flags[field.name] = Flag(name, value, descriptions[field.name], str(default))
    return flags


def grouped_flags(command: type) -> dict[str, list[Flag]]:
    """The command's flags under their headings, with the most important first."""
    flags = _flags(command)
    if len(flags) <= FEW:
        positional_first = sorted(flags.values(), key=lambda flag: flag.name.startswith("-"))
        return {"options": positional_first} if flags else {}
    groups = {
        title: [flags.pop(name) for name in names.split() if name in flags]
        for title, names in GROUPS.items()
    }
    groups[OWN] = list(flags.values())
    return {title: own for title, own in groups.items() if own}


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)


def help_text(name: str, command: type) -> str:
    """argparse only lays the text out. tyro parses the arguments, but cannot group them."""
    groups = grouped_flags(command)
    positional = [f.name for own in groups.values() for f in own if not f.name.startswith("-")]
    parser = argparse.ArgumentParser(
        usage=" ".join(["privkernels", name, *positional, *(["[OPTIONS]"] if groups else [])]),
        description=inspect.getdoc(command),
        epilog="\n  ".join(["examples:", *examples(name)]),
        formatter_class=_Formatter,
        add_help=False,
    )
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            text = flag.description + (f" Default: {flag.default}." if flag.default else "")
            shown = f"{flag.name} {flag.value}".strip()
            group.add_argument(flag.name.strip("-"), metavar=shown, help=text.replace("%", "%%"))
    return parser.format_help()


def examples(name: str) -> list[str]:
    return [f"privkernels {name} {arguments}".strip() for arguments in EXAMPLES[name]]
