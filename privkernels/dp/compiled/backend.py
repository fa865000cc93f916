"""What dynamo is given in place of the user's callback and backend."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch._dynamo.convert_frame import CatchErrorsWrapper, ConvertFrameAssert
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.types import ConvertFrameReturn
from torch._guards import TracingContext
from torch._higher_order_ops.utils import _in_hop_compile

from ..loop.calm import Calm
from ..per_example.plan import Unplanned
from ..per_example.recorder import Recorder, Recorders
from ..per_example.trees import tensors
from ..stand_in import StandIn
from .frames import current_recorder, never_compile
from .graph import Graph, without_modes
from .rewriter import Rewriter

for _mode in (Recorder, Recorders):
    never_compile(_mode.__torch_function__, nor_its_calls=True)


def obstacle(callback: Any, recorder: Recorder) -> str | None:
    if type(recorder) is not Recorder:
        return "it routes tokens or packs sequences, so its layers' shapes depend on the data"
    if not isinstance(callback, CatchErrorsWrapper):
        return "the compiler's stance is not the default"
    if getattr(innermost_backend(callback), "compiler_name", None) == "cudagraphs":
        return "the cudagraphs backend would replay over tensors that clipping still needs"
    return None


def _matters(guard: Any) -> bool:
    """The recorder is on only when the graph runs. And any stand-in will do for another, so that a
    model's blocks share a graph: what it stands for has guards of its own."""
    is_stand_in = guard.guard_type == "CLOSURE_MATCH" and isinstance(guard.value, StandIn)
    return guard.guard_type != "TORCH_FUNCTION_STATE" and not is_stand_in


class Callback:
    """Has dynamo trace a frame as if nothing recorded it. The recorder stays on between graphs."""

    def __init__(self, users: Any) -> None:
        own_filter = users.hooks.guard_filter_fn

        def keep(guards: Sequence[Any]) -> list[bool]:
            kept = own_filter(guards) if own_filter else [True] * len(guards)
            return [own and _matters(guard) for guard, own in zip(guards, kept, strict=True)]

        converter = users._torchdynamo_orig_backend
        whole = isinstance(converter, ConvertFrameAssert)
        context: Any = torch._dynamo.optimize(
            Backend(innermost_backend(users)),
            nopython=whole,
            guard_filter_fn=keep,
            recompile_limit=getattr(converter, "_recompile_limit", None),
        )
        self._torchdynamo_orig_backend = context.callback  # dynamo finds its cache by this chain

    @classmethod
    def standing_for(cls, users: Any) -> "Callback | None":
        if _in_hop_compile():  # torch's own use of dynamo, in an eager torch.cond say
            return None
        if not hasattr(users, "_privkernels_callback"):
            users._privkernels_callback = cls(users)
        return users._privkernels_callback

    def __call__(self, frame: Any, *rest: Any) -> Any:
        recorder = current_recorder()
        if recorder is None:  # torch has taken it off the stack, to hand it a call
            return ConvertFrameReturn(apply_to_code=False)
        marks = _any_batch_size(frame.f_locals, recorder.ledger.rows)
        with without_modes((Recorder, Recorders, Calm)), _tracing(recorder), marks:
            return self._torchdynamo_orig_backend(frame, *rest)


_recorders: list[Recorder] = []  # of the frames being traced


@contextlib.contextmanager
def _tracing(recorder: Recorder) -> Iterator[None]:
    with torch._dynamo.convert_frame.compile_lock:
        _recorders.append(recorder)
        try:
            yield
        finally:
            _recorders.pop()


@contextlib.contextmanager
def _any_batch_size(variables: Any, rows: int) -> Iterator[None]:
    """Marks what looks like the batch axis, so that the first graph serves every Poisson batch.
    A wrong guess costs one more compilation."""
    marked = []
    for tensor in tensors(dict(variables)) if rows > 1 else ():
        axes = [axis for axis, size in enumerate(tensor.shape) if size == rows]
        if not axes and tensor.ndim and not tensor.shape[0] % rows:
            axes = [0]
        if axes and not isinstance(tensor, nn.Parameter):
            marked.append((tensor, set(vars(tensor))))
            torch._dynamo.maybe_mark_dynamic(tensor, axes[0])
    try:
        yield
    finally:
        for tensor, before in marked:
            for name in vars(tensor).keys() - before:
                delattr(tensor, name)


class Backend:
    """Rewrites each graph, and hands it to the user's backend."""

    def __init__(self, users: Any) -> None:
        self._users = users

    def __eq__(self, other: object) -> bool:
        """So that blocks which were compiled one by one share a graph."""
        return isinstance(other, Backend) and self._users == other._users

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        rewriter = Rewriter(_recorders[-1])
        rewritten, examples = rewriter.rewrite(module, inputs)
        if reason := rewriter.lost:

            def refuse(*_: Any) -> None:  # raised from here, it would read as a compiler's bug
                raise Unplanned(reason)

            return refuse
        plain = fx.GraphModule(rewritten, copy.deepcopy(rewritten.graph))  # backends edit theirs
        on_cpu = all(t.is_cpu for t in inputs if isinstance(t, Tensor))
        if rewriter.has_checkpoints:
            warnings.warn(
                "a checkpoint inside a compiled graph keeps its layers' inputs for clipping, and "
                "so saves little memory: compile the blocks one by one, not the model around them",
                stacklevel=2,
            )
        # A checkpointed model's backward pass may run twice, and donated buffers are overwritten.
        with torch._functorch.config.patch(donated_buffer=False):
            compiled = self._compile(rewritten, examples, on_cpu)
        if metadata := TracingContext.get().fw_metadata:
            metadata.bw_donated_idxs = []  # None would still forbid it
        return Graph(compiled, plain, rewriter.recipe)

    def _compile(self, module: fx.GraphModule, examples: list[Any], on_cpu: bool) -> Any:
        if not isinstance(self._users, torch._TorchCompileInductorWrapper):
            return self._users(module, examples)
        options = {"triton.cudagraphs": False}
        if self._users.get_compiler_config()["triton.cudagraphs"]:
            warnings.warn(
                "a private model is compiled without the compiler's CUDA graphs, whose replays "
                "would overwrite tensors that clipping still needs",
                stacklevel=2,
            )
        if on_cpu:  # where inductor's own generator keeps 32 bits of its seed
            options["fallback_random"] = True
        return self._users(module, examples, config_patches=options)
