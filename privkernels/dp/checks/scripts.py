"""Decides whether a call of the model is watched under the mode, or repeats one that was."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..gradients.collector import Collector
from ..gradients.plan import CallPlan, Func
from ..gradients.recorder import Recorder
from ..gradients.routing import RoutingRecorder
from ..gradients.sparse import Fingerprint, Layers, Marks, Rehearsal, SparseRecorder, unmark
from ..python_state import PythonState
from ..trees import leaves, reachable_tensors, tensors
from .model import CheckedModel
from .tape.tracked import Tracked

MOST_CHANGES = 4  # calls in a row that differ from the one before, until no more are compared
MOST_SETTINGS = 64  # that each get a check of their own
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class Script:
    """What a watched call of one plan did, with this state and these arguments."""

    state: PythonState
    arguments: list[Any]
    funcs: list[Func]
    fingerprint: Fingerprint
    layers: Layers
    half_precision: bool
    needs_mode: bool


class Scripts:
    """A call is repeated only while nothing that it could choose by has changed. If it does other
    things even so, its gradients are still right, and it is checked as a new one before the step.
    """

    def __init__(self, model: CheckedModel) -> None:
        self._model = model
        self._changes = 0
        self._snapshot: PythonState | None = None
        self._all_settings: set[Hashable] = set()
        self.steady = False  # the latest call did as the one before, and drew nothing on the host

    def note_settings(self) -> None:
        """Before a call. A weight that grows from zero makes no new operation, and still needs a
        new check."""
        model = self._model
        if model.replaying or len(self._all_settings) >= MOST_SETTINGS:
            return
        if model.python_state is None or model.python_state is not self._snapshot:
            self._snapshot = model.python_state or self._snapshot or PythonState(model.module)
            if (settings := self._snapshot.magnitudes()) is None:
                self._snapshot = PythonState(model.module)
            model.settings = settings or self._snapshot.magnitudes()
            self._all_settings.add(model.settings)

    def recorder(self, plan: CallPlan, collector: Collector, call: Any) -> Recorder:
        model, script = self._model, plan.scripts.get(collector.rows == 1)
        if plan.gathers:
            return RoutingRecorder(plan, collector)
        arguments = self._arguments(call)
        if model.replaying or not model.may_run_alone or self._changes >= MOST_CHANGES:
            return Recorder(plan, collector)
        if plan.draws_on_host or arguments is None:
            return Recorder(plan, collector)
        changed = model.python_state is None or bool(script and script.arguments != arguments)
        self._changes = self._changes + 1 if changed else 0
        if model.python_state is None:
            model.python_state = PythonState(model.module)
            self._marks = Marks([*model.state.values()], model.modules, model.plain_forwards())
        if changed or script is None or script.state is not model.python_state:
            return Rehearsal(plan, collector, self._marks)
        if script.needs_mode or not all(type(t) in (Tensor, Tracked) for t in tensors(call)):
            return Recorder(plan, collector)
        return SparseRecorder(plan, collector, self._marks, script.layers)

    def ran(self, recorder: Recorder, call: Any, result: Any) -> None:
        """After the call, for which `recorder` came from here."""
        scripts, single = recorder.plan.scripts, recorder.collector.rows == 1
        script, state = scripts.get(single), self._model.python_state
        if self._model.replaying:
            return
        if isinstance(recorder, SparseRecorder) and script:
            self._compare(recorder, script, reachable_tensors(result))
        elif isinstance(recorder, Rehearsal) and state:
            self.steady = False
            needs_mode = recorder.needs_mode or not self._may_go_unwatched()
            scripts[single] = Script(
                state,
                self._arguments(call) or [],
                recorder.funcs.copy(),  # a checkpoint's second run adds to them
                recorder.fingerprint,
                recorder.layers,
                recorder.half_precision,
                needs_mode or not state.holds(),
            )
        else:
            same = script and script.state is state and recorder.funcs == script.funcs
            self.steady = bool(same) and self._changes == 0

    def _compare(self, recorder: SparseRecorder, script: Script, outputs: list[Tensor]) -> None:
        unmark(outputs)
        # Such an output took a tensor of some batch that is not among the arguments.
        foreign = any(isinstance(t, Tracked) and t.grad_fn is not None for t in outputs)
        self.steady = recorder.fingerprint == script.fingerprint and not foreign
        recorder.half_precision |= script.half_precision
        if self.steady:
            recorder.funcs = script.funcs.copy()
        else:
            recorder.deviation, script.needs_mode = str(hash(recorder.fingerprint)), True

    def _may_go_unwatched(self) -> bool:
        """A hook may keep an activation for the loss, and only a plain parameter takes a mark."""
        model, everywhere = self._model, nn.modules.module
        tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
        tables += [t for m in model.modules for t in (m._forward_hooks, m._forward_pre_hooks)]
        return not any(tables) and all(type(p) is nn.Parameter for p in model.parameters)

    def _arguments(self, call: Any) -> list[Any] | None:
        """Those beside its tensors, and the weights' kind. None if one could change unseen."""
        others = [leaf for leaf in leaves(call) if not isinstance(leaf, Tensor)]
        if not all(type(value) in _CONSTANTS for value in others):
            return None
        return [*others, *((p.dtype, p.device) for p in self._model.parameters[:1])]
