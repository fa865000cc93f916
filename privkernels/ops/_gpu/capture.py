"""CUDA graphs. A replay runs the kernels again, but none of the Python that launched them."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

ALIGNMENT = 16  # of a table, in words
REMEDY = "Keep it outside the capture, or let optimizer.graphed() capture the step."


_pinned: list[Tensor] = []  # for good: nothing tells when a user's graph has gone


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def captured_elsewhere() -> bool:
    """As by torch.cuda.graph, make_graphed_callables or torch.compile's reduce-overhead."""
    return capturing() and GraphRecorder.tables is None


def refuse_noise() -> None:
    if capturing():
        raise RuntimeError(
            f"noise cannot be drawn in a CUDA graph, since every replay would repeat it. {REMEDY}"
        )


def step_within_loss(optimizer: torch.optim.Adam) -> None:
    """A fused Adam's step, which a graph may hold. Torch warns of that setting outside one."""
    for group in optimizer.param_groups:
        group["capturable"] = capturing()
    optimizer.step()


def pinned(tensor: Tensor) -> Tensor:
    """A copy to send without waiting. Under capture it is kept, since each replay reads it."""
    staged = tensor.pin_memory()
    if capturing():
        _pinned.append(staged)
    return staged


class Tables:
    """A graph's kernel tables, which are uploaded once. They lie outside its pool, where the
    tensors that had their memory before would overwrite them in each replay."""

    def __init__(self, room: int, device: torch.device) -> None:
        self.memory = torch.empty(room, dtype=torch.int64, device=device)
        self.words: list[int] = []

    def place(self, words: list[int]) -> Tensor | None:
        """None if there is no room for them."""
        start = len(self.words)
        self.words += [*words, *[0] * (-len(words) % ALIGNMENT)]
        fits = len(self.words) <= len(self.memory)
        return self.memory[start : start + len(words)] if fits else None


class GraphRecorder:
    """Captures graphs that share one pool of memory, so that only one may run at a time."""

    tables: Tables | None = None  # of the graph in the making; autograd's thread needs them too

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._first: Any = None  # a pool goes with its last graph

    @staticmethod
    def takes(device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, work: Callable[[], T]) -> Callable[[], T]:
        """Runs `work` once, and captures it. Each replay refills the tensors that it returned."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        collects = gc.isenabled()
        try:
            # The rehearsal compiles and checks the kernels, and measures their tables.
            GraphRecorder.tables = Tables(0, self._device)
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                work()
            current.wait_stream(self._stream)
            GraphRecorder.tables = tables = Tables(
                2 * len(GraphRecorder.tables.words), self._device
            )
            torch.clear_autocast_cache()  # a cached cast would freeze its weight
            gc.disable()  # a graph that is destroyed in another's capture spoils it
            # A loader's thread may pin memory meanwhile, which the global mode forbids.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                result = work()
        finally:
            GraphRecorder.tables = None
            torch.clear_autocast_cache()
            if collects:
                gc.enable()
        self._first = self._first or graph
        used = min(len(tables.words), len(tables.memory))
        tables.memory[:used].copy_(torch.tensor(tables.words[:used], device="cpu"))

        def replay(_kept: Tables = tables) -> T:
            graph.replay()
            return result

        return replay
