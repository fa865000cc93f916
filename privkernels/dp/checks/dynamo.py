"""Keeps torch.compile out of a private step, whose layers must be seen as they run.

A program that asks for it keeps working. Importing this does not import dynamo.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from ...runtime.torch_internals import dynamo, eval_frame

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
    external_utils, trace_rules = dynamo("external_utils"), dynamo("trace_rules")
    return external_utils.wrap_inline(forward) if trace_rules.check(forward) else forward


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compiled functions run as they were written."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    callback = eval_frame.set_eval_frame(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        eval_frame.set_eval_frame(callback)


def is_compiled(module: nn.Module) -> bool:
    return "dynamo_ctx" in vars(module) or module._compiled_call_impl is not None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a wrapper such as torch.compile's."""
    inner = getattr(module, "_orig_mod", module)
    if "dynamo_ctx" in vars(module) and torch.__version__ < "2.14":
        # There dynamo may trace the class's forward, and go past the private one.
        module.forward = inner.__call__
    return inner


def count_as_compiled() -> None:
    """With fullgraph=True, torch raises if a call compiled nothing."""
    count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if count and count(-1) >= 0:  # it was counting
        count(1)
