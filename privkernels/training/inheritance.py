"""What a run's initial weights, and a student's teacher, have already spent."""

import copy
import filecmp
import math
from pathlib import Path
from typing import Any

from torch import nn

from ..data import reading
from ..dp import spending
from ..dp.accounting import Accountant
from ..dp.accounting.correlation import Plan
from ..dp.accounting.run_ledger import column_named, ledger_of
from ..dp.errors import PrivacyError
from ..dp.preparation import Preparation
from ..runtime import paths
from ..runtime.ranks import Ranks
from ..tasks.language import MODEL
from ..tasks.supervised import Supervised
from ..tasks.task import Task
from .config import FROM_PYTHON, PrivateConfig, RunConfig, StudentConfig
from .run_folder import RELEASED, RunFolder
from .settings import ModelSettings, PrivacySettings, resolve

REMEDY = "If they learnt from other people only, pass --other-people, or other_people=True"


def modules_of(task: Task) -> list[nn.Module]:
    """The modules whose weights are published: the model, and a linear head's frozen backbone."""
    return [task.module, *([task.probe.body.module] if task.probe else [])]


def _folders(model: ModelSettings) -> list[Path]:
    names = filter(None, [model.model, *model.starts])
    # Only init takes a bare folder, and the readers have made that absolute.
    found = (Path(paths.path_in(paths.located(name))) for name in names)
    return [path for path in found if path.is_absolute() and path.is_dir()]


def _check_starts(config: RunConfig, folders: list[Path], other_people: bool) -> None:
    """Refuses initial weights from a run on this same data, unless its ε is added to this run's."""
    for run in (RunFolder(own.parent if own.name == MODEL else own) for own in folders):
        metrics = run.read_json("metrics.json") if run.finished else {}
        if "guarantee" not in metrics:  # as in another library's folder
            continue
        charged = metrics["private"] and not other_people
        if not charged and run.read_config().get("data") == config.data != FROM_PYTHON:
            raise PrivacyError(
                f"{run.path} was trained on this same data, so its weights are not a public "
                "start: start from a private run, without --other-people, or from public weights"
            )


def begun_with(config: RunConfig, ranks: Ranks) -> dict[str, Any] | None:
    """The settings of the run that `config` resumes, or None if it has saved no step yet."""

    def noted() -> dict[str, Any] | None:
        folder = RunFolder(config.out or "")
        begun = config.resume and (folder.path / RELEASED).exists()
        return folder.read_json(RELEASED)["settings"] if begun else None

    return next(filter(None, ranks.on_each(noted)), None)


def look_up(config: RunConfig, task: Task) -> Accountant:
    """A ledger of what the initial weights and any teacher have spent. All ranks must call it.

    A resumed run keeps what it found at its start, since its noise was calibrated to that.
    """
    privacy = resolve(PrivacySettings, config)
    ledger = Accountant(privacy.accountant)
    ledger.protect("row" if task.units is None else "person", column_named(task.unit))
    if not (settings := begun_with(config, task.ranks)):
        options: dict[str, Any] = {"other_people": privacy.other_people, "ranks": task.ranks}
        folders = _folders(resolve(ModelSettings, config))
        task.ranks.on_each(lambda: _check_starts(config, folders, privacy.other_people))
        for module in modules_of(task):
            spending.look_up(ledger, module, folders=folders, **options)
    elif "earlier" in settings:
        ledger.load_state_dict(settings["earlier"])
    if isinstance(config, StudentConfig) and isinstance(task, Supervised):
        # On resuming too, since another teacher may have taken the place of the first.
        state = task.ranks.on_first(lambda: _teachers_spending(config, task))
        if state and (privacy.other_people or config.public_teacher):
            ledger.put_aside(state)
        elif state:
            ledger.load_state_dict(state)
            ledger.charge_aside()
    return ledger


def is_same_data(one: str | None, other: str) -> bool:
    """Whether both are one file or folder, or equal files. Built-in data is public, and never
    counts."""
    if not one or other in (FROM_PYTHON, *reading.BUILT_IN):
        return False
    are_files = Path(one).is_file() and Path(other).is_file()
    return one == other or (are_files and filecmp.cmp(one, other, shallow=False))


def _teachers_spending(config: StudentConfig, task: Supervised) -> dict[str, Any] | None:
    """The state of the teacher's ledger, or None for a public teacher without one. It refuses a
    teacher that is neither private nor public."""
    if task.teacher:
        spending.look_up(found := Accountant(), task.teacher.module)
        name, state = "the teacher", found.state_dict() if found.has_spent() else None
    elif config.teacher and Path(config.teacher).is_dir():
        run = RunFolder(config.teacher)
        name, state = f"the teacher {run.path}", ledger_of(run.path)
        charged = state and not (config.public_teacher or config.other_people)
        if not run.finished:
            raise ValueError(f"{name} is no finished run: finish it with --resume, or give another")
        if not charged and is_same_data(run.read_config().get("data"), config.data):
            raise PrivacyError(
                f"{name} was trained on this same data, so it is not public: take a teacher from "
                "other people's data, or a private run without --public-teacher or --other-people",
            )
    else:
        raise PrivacyError(
            "a private student needs a finished teacher, since one that is trained here would pass "
            "the data on without noise: give --teacher RUN, or a module as teacher=",
        )
    if not state and not config.public_teacher:
        raise PrivacyError(
            f"{name} has no ε, so the student could reveal all that it learnt: train it with "
            "dpsgd, or, if it learnt nothing from these people, pass --public-teacher, or "
            "public_teacher=True",
        )
    return state


def starts_of(config: PrivateConfig) -> str:
    """What the run has inherited from, in words."""
    taught = isinstance(config, StudentConfig) and not config.public_teacher
    return "the teacher and the initial weights" if taught else "the initial weights"


def with_preparation(earlier: Accountant, preparation: Preparation) -> Accountant:
    """A new ledger, of all that comes before the run's first step."""
    ledger = copy.deepcopy(earlier)
    ledger.charge_run("this run", Plan(1.0, 1.0, 0), 0, preparation)
    return ledger


def check_room(ledger: Accountant, config: PrivateConfig, delta: float) -> None:
    spent, epsilon, starts = ledger.get_epsilon(delta), config.epsilon, starts_of(config)
    if spent == math.inf:
        cause = (
            "by PD-SGD, whose ε cannot be combined with any other"
            if "pdsgd" in ledger.caveats
            else "with next to no noise"
        )
        raise PrivacyError(f"{starts} were trained {cause}. {REMEDY}")
    if epsilon and spent >= 0.99 * epsilon:
        raise PrivacyError(
            f"{starts} and this run's preparation have spent ε = {spent:.3g}, which leaves "
            f"nothing of epsilon = {epsilon:g}. epsilon is the model's total, so raise it. "
            f"{REMEDY}"
        )
