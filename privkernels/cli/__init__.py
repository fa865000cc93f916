"""The command line. Results go to standard output, and progress to standard error."""

import contextlib
import functools
import io
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .._version import __version__
from ..methods import CONFIGS
from ..training.config import RunConfig
from . import audits, runs, tuning
from .commands import Bench, Describe, Info
from .epsilon import Epsilon
from .help import help_text

# As torch says it on a CPU and on a GPU, and Python when a stack does not fit.
OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|can't start new thread")
COMMANDS: dict[str, Any] = {
    **{f"train {name}": config for name, config in CONFIGS.items()},
    "describe": Describe,
    "eval": runs.Eval,
    "predict": runs.Predict,
    "probe": runs.ProbeEncoder,
    "compare": runs.Compare,
    "audit membership": audits.AuditMembership,
    "audit distillation": audits.AuditDistillation,
    "audit inversion": audits.AuditInversion,
    "audit extraction": audits.AuditExtraction,
    "audit deniability": audits.AuditDeniability,
    "tune dpsgd": tuning.TuneDPSGD,
    "tune pdsgd": tuning.TunePDSGD,
    "tune dpcap": tuning.TuneDPCap,
    "export": runs.Export,
    "epsilon": Epsilon,
    "bench": Bench,
    "info": Info,
}


def _usage(prefix: str) -> str:
    rows = [
        f"  {name:20}{kind.__doc__.splitlines()[0]}"
        for name, kind in COMMANDS.items()
        if name.startswith(prefix)
    ]
    closing = "`privkernels COMMAND --help` lists a command's options, and gives examples."
    return "\n".join(["usage: privkernels COMMAND [OPTIONS]", "", *rows, "", closing])


def _saved(config: RunConfig, args: list[str]) -> Any:
    """The settings of the run that `config` resumes, so that they need not be given again."""
    from ..training import trust
    from ..training.finished import saved_config
    from ..training.run_folder import RunFolder

    folder = RunFolder(config.out or "")
    if not (folder.path / "config.json").exists():
        if not any(arg.partition("=")[0] == "--data" for arg in args):
            raise ValueError(
                f"{folder.path} has no saved settings to resume: give the run's whole command "
                "again, with --data"
            )
        return None
    settings = folder.read_config()
    if settings.get("method") != config.method:
        raise ValueError(
            f"{folder.path} holds a {settings.get('method')} run: resume it with that method"
        )
    # Device, out and shard come from this command line. So do switches that are on, since the
    # parser has no flag for a switch whose default is True.
    given = {k: v for k, v in vars(config).items() if v is True or k in ("device", "out", "shard")}
    # The run fills these in itself, once it has checked that their code may be imported.
    return saved_config(type(config), settings | dict.fromkeys(trust.NAMING_CODE) | given)


def _run(args: list[str]) -> tuple[Any, dict[str, Any]]:
    import tyro

    words = 2 if args[:1] in (["train"], ["audit"], ["tune"]) else 1
    name = " ".join(args[:words])
    if name not in COMMANDS:
        if args[words - 1 : words] in (["-h"], ["--help"]) or not args:
            print(_usage(args[0] if words == 2 else ""))
            raise SystemExit(0)
        raise ValueError(f"unknown command {name!r}: choose from {', '.join(COMMANDS)}")
    if {"-h", "--help"}.intersection(args):
        print(help_text(name, COMMANDS[name]), end="")
        raise SystemExit(0)
    options = (tyro.conf.FlagCreatePairsOff,)
    parse = functools.partial(
        tyro.cli, COMMANDS[name], args=args[words:], prog=f"privkernels {name}", config=options
    )
    command = parse()
    trains = args[0] == "train" or name == "tune dpsgd"
    if trains and command.resume and (saved := _saved(command, args)):
        switches = {f"--{k.replace('_', '-')}" for k, v in vars(saved).items() if v is True}
        rest = [arg for arg in args[words:] if arg.replace("_", "-") not in switches]
        command = parse(default=saved, args=rest)
    with contextlib.redirect_stdout(sys.stderr):  # a user's model may print
        if args[0] != "train":
            return command, command.run()
        from ..methods.registry import train

        return command, train(command)


def _for_people(result: Mapping[str, Any]) -> str:
    from ..report.page import readable

    width, lines = max(map(len, result)), []
    for name, value in result.items():
        parts = [readable(value)]
        if isinstance(value, Mapping):
            parts = [f"{key}: {readable(item)}" for key, item in value.items()]
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            parts = [readable(item) for item in value]
        lines += [f"{'' if i else name:{width}}  {part}" for i, part in enumerate(parts)]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal cannot show ε
    if args == ["--version"]:
        print(__version__)
        return
    try:
        command, result = _run(args)
    except BrokenPipeError:  # as under `| head`
        raise SystemExit(1) from None
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        print(
            "privkernels: out of memory. Use fewer rows or columns, a smaller --micro-batch-size, "
            "or a machine with more memory",
            file=sys.stderr,
        )
        raise SystemExit(2) from None
    except (ValueError, OSError) as error:
        print("privkernels:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print(
            "privkernels: interrupted; to continue a training run, add --out RUN --resume",
            file=sys.stderr,
        )
        raise SystemExit(130) from None
    if isinstance(command, RunConfig) and int(os.environ.get("RANK", 0)):
        return  # only the first rank prints the result
    if sys.stdout.isatty():
        print(getattr(command, "render", _for_people)(result))
    else:  # JSON has no infinity and no NaN
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))
    if hasattr(command, "failed") and command.failed(result):
        raise SystemExit(1)
