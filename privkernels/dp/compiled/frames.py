"""Tells dynamo which frames to compile, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.overrides import _get_current_function_mode_stack

from ..per_example.recorder import Recorder, Recorders

F = TypeVar("F", bound=Callable[..., Any])


def never_compile(function: Callable[..., Any], *, nor_its_calls: bool) -> None:
    """Dynamo leaves the function's own frames alone. It still inlines it into others."""
    actions = eval_frame._FrameAction
    below = actions.SKIP if nor_its_calls else actions.DEFAULT
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, below)
    )


def uncompiled(function: F) -> F:
    """As torch.compiler.disable, but with no wrapper to pay for, and no import of dynamo."""
    never_compile(function, nor_its_calls=True)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@uncompiled
def with_frame(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo starts no graph in the forward of torch's own modules, such as Sequential."""
    from torch._dynamo import external_utils, trace_rules

    return external_utils.wrap_inline(forward) if trace_rules.check(forward) else forward


def current_recorder() -> Recorder | None:
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, Recorder | Recorders):
            return mode if isinstance(mode, Recorder) else _chosen(mode)
    return None


def _chosen(recorders: Recorders) -> Recorder:
    with torch._C.DisableTorchFunction():  # any call makes it choose
        recorders.__torch_function__(torch.is_grad_enabled, ())
    return recorders._current


def count_as_compiled() -> None:
    """With fullgraph=True, torch raises if a call compiled nothing, as a probe or no rows do."""
    count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if count and count(-1) >= 0:  # it was counting
        count(1)
