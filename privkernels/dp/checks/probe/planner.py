"""Keeps the plans of one forward method, and probes it when none fits."""

import contextlib
from typing import Any

import torch

from ....ops._gpu.capture import capturing
from ...errors import PrivacyError
from ...gradients.passes import BatchedPass, Forward, Pass
from ...gradients.plan import CallPlan, Func
from ...gradients.ragged import BagFinder, Bags, RowLists, boxed, unboxed
from ...trees import leaves, reachable_tensors, tensors
from ..model import CheckedModel
from ..no_randomness import DisableRandomness
from ..sandbox import Sandbox, same
from .probe import ModelProbe

MOST_EXTENSIONS = 24  # probes for the layers that a plan lacks
MOST_BRANCHES = 64  # plans for one kind of input that differ in its integers


class Planner:
    """Caches a plan for each input signature. Wrap ragged inputs with `box()` first."""

    def __init__(self, model: CheckedModel, forward: Forward) -> None:
        self._model, self._forward = model, forward
        self._latest: list[Func] = []
        self._operations: set[tuple[str, str]] = set()
        self._buffers: dict[str, tuple[int, torch.Tensor]] = {}  # each one's id, and a copy
        self._row_lists = RowLists()
        self._skips_layers = False  # at random
        self.forget()

    def forget(self) -> None:
        self._plans: dict[Any, list[CallPlan]] = {}
        self._bags: dict[Any, list[Bags]] = {}

    def box(self, call: Any) -> Any:
        if not call[1] and len(call[0]) == 1 and isinstance(call[0][0], torch.Tensor):
            return call
        call = self._row_lists.boxed(call)
        inputs = tensors(call)
        vectors = [t.ndim == 1 and t.dtype in (torch.int32, torch.int64) for t in inputs]
        key = tuple(call[1]), tuple(vectors)
        if sum(vectors) > 1 and key not in self._bags and self._may_look(inputs):
            with Sandbox(self._model.module).run(), BagFinder(inputs) as finder:
                args, kwargs = unboxed(call)
                self._forward(*args, **kwargs)
            self._bags[key] = list(finder.found.values())
        return boxed(call, self._bags.get(key, ()), self._model.batch_first)

    def _may_look(self, inputs: list[torch.Tensor]) -> bool:
        return self._model.may_run_alone and all(t.numel() for t in inputs)

    def known(self, call: Any) -> tuple[CallPlan, int] | None:
        """A plan that fits, and the batch size."""
        inputs, numbers = tensors(call), _numbers(call)
        fitting = ((plan, plan.rows(inputs)) for plan in self._plans_for(call))
        found = [(plan, rows) for plan, rows in fitting if rows is not None]
        return (
            next((pair for pair in found if pair[0].numbers == numbers), found and found[0]) or None
        )

    def probe(self, call: Any) -> tuple[CallPlan, int]:
        plans = self._plans_for(call)
        plan = self._probed(call, plans, fixed=self._skips_layers)
        if plan.lost and plan.is_random and not self._skips_layers and self._model.may_run_alone:
            # Dropout draws more for more rows, so each trial may have skipped other layers.
            with contextlib.suppress(PrivacyError):
                if not (steady := self._probed(call, plans, fixed=True)).lost:
                    plan, self._skips_layers = steady, True
        plan.numbers = _numbers(call)
        plans.append(plan)
        return plan, plan.rows(tensors(call)) or 0

    def extend(self, plan: CallPlan, call: Any) -> bool:
        """Looks for layers that were skipped at random while `plan` was made. False if no more
        can be found that way."""
        if not (plan.is_random or self._skips_layers) or plan.extensions == MOST_EXTENSIONS:
            return False
        more = self._probed(call, [], fixed=True, coins=plan.extensions > 0)
        plan.extensions += 1
        if more.lost or more.gathers or (more.inputs, more.outputs) != (plan.inputs, plan.outputs):
            plan.extensions = MOST_EXTENSIONS
            return False
        self._skips_layers |= not more.steps.keys() <= plan.steps.keys()
        plan.steps = more.steps | plan.steps
        plan.coupled_totals |= more.coupled_totals
        return True

    def _probed(
        self, call: Any, earlier: list[CallPlan], *, fixed: bool, coins: bool = False
    ) -> CallPlan:
        """A `fixed` probe has no dropout. Unless it draws `coins`, it keeps the usual layers."""
        self._model.probing = True
        try:
            with (
                DisableRandomness(lambda: False, coins=coins) if fixed else contextlib.nullcontext()
            ):
                return ModelProbe(self._model, self._forward, call).plan(earlier)
        finally:
            self._model.probing = False

    def notice(self, forward: BatchedPass, lost: str = "") -> None:
        """New operations, as after a warm-up, may keep data in the model as the probed ones did
        not. The loop's check compares gradients, and would not see that.

        `lost` is what cut the pass short, if anything did.
        """
        model, funcs = self._model, forward.recorder.funcs
        lost = lost or forward.recorder.deviation
        if (funcs == self._latest and not lost) or model.replaying or capturing():
            return
        operations = forward.operations() | ({("lost", lost)} if lost else set())
        if (self._latest or lost) and model.may_run_alone and not operations <= self._operations:
            in_place = bool(forward.recorder.deviation) or any(
                b.endswith("_") and b[-2] != "_" for _, b in operations - self._operations
            )
            changed = self._changed_buffers(in_place=in_place)
            ModelProbe(model, self._forward, forward.call).check_writes(
                forward.recorder.plan, changed
            )
        if model.may_run_alone and not operations <= self._operations:
            self._buffers = {k: (id(b), b.clone()) for k, b in _saved_buffers(model.module).items()}
        self._latest = funcs.copy()  # a checkpoint's second run adds to them
        self._operations |= operations

    def _changed_buffers(self, *, in_place: bool) -> list[str]:
        """Since the last new operations. With no new write among them, the loop set the values."""
        return [
            name
            for name, buffer in _saved_buffers(self._model.module).items()
            if name in self._buffers
            and (in_place or id(buffer) != self._buffers[name][0])
            and not same(buffer, self._buffers[name][1].to(buffer))
        ]

    def may_differ(self, plan: CallPlan, call: Any) -> bool:
        """Whether an integer among the inputs may have chosen another branch than the plan's."""
        branches = {each.numbers for each in self._plans_for(call)}
        return plan.numbers != _numbers(call) and len(branches) < MOST_BRANCHES

    def describes(self, plan: CallPlan, forward: Pass, result: Any) -> bool:
        outputs = reachable_tensors(result)
        return len(outputs) == len(plan.outputs) or not self.may_differ(plan, forward.call)

    def _plans_for(self, call: Any) -> list[CallPlan]:
        key = (
            self._model.modes,
            tuple(call[1]),
            tuple(leaf for leaf in leaves(call) if leaf is None or isinstance(leaf, bool | str)),
            tuple((t.ndim, t.dtype, t.device, t.requires_grad) for t in tensors(call)),
            tuple(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")),
        )
        return self._plans.setdefault(key, [])


def _saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }


def _numbers(call: Any) -> tuple[int, ...]:
    return tuple(leaf for leaf in leaves(call) if type(leaf) is int)
