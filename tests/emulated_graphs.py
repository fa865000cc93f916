"""CUDA graphs without a GPU: torch.cuda's capture, for CPU tensors and interpreted kernels.

As on a GPU, a capture changes no memory that is older than itself and cannot read a value back.
A replay runs the recorded operations and launches on the same memory, and none of the Python
around them. Random operations take the generator's state of that moment.
"""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from privkernels.ops._gpu import capture, triton_launch
from privkernels.ops.noise import cpu, reference

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero"}
_MAY_COPY = {"to", "contiguous", "reshape", "flatten"}  # below autograd these arrive whole


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _memory(tensor):
    """An alias that keeps its memory and strides, whatever becomes of the tensor."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=tensor.dtype).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def _address(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr()


def _is_key(tensor):
    return tensor.dtype == torch.int64 and tensor.shape == (5,)


class Graph:
    def __init__(self):
        self.nodes, self.pool = [], {}

    def replay(self):
        with torch.no_grad(), torch._C._DisableAutocast():
            for function, args, kwargs, outputs in self.nodes:
                results = function(*args, **kwargs)
                for output, result in zip(outputs, _tensors(results), strict=False):
                    output.copy_(result)


class _Capture(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.pool = graph, graph.pool

    def launch(self, start, *args):
        self.graph.nodes.append((start, tree_map_only(torch.Tensor, _memory, args), {}, []))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op._schema.name.split("::")[1]
        if name in _READS:
            raise RuntimeError(f"operation not permitted when stream is capturing: {name}")
        if op.namespace == "privkernels":  # its Python runs in the capture, and never again
            with self:
                return op.redispatch(_CPU, *args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            result = op(*args, **kwargs)
            if name not in _MAY_COPY or _address(result) == _address(args[0]):
                return result
        frozen = tree_map_only(torch.Tensor, _memory, (args, kwargs))
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in op._schema.arguments if a.is_write]
        if written:
            self.graph.nodes.append((op, *frozen, []))
            if all(_address(tensor) in self.pool for tensor in _tensors(written)):
                return op(*args, **kwargs)
            return written[0] if op._schema.returns else None
        if name == "native_batch_norm":  # whose schema does not say that it moves the statistics
            args = *args[:3], *tree_map_only(torch.Tensor, torch.clone, args[3:])
        result = op(*args, **kwargs)
        outputs = [_memory(tensor) for tensor in _tensors(result)]
        self.pool |= {_address(tensor): tensor for tensor in outputs}
        self.graph.nodes.append((op, *frozen, [] if "empty" in name else outputs))
        return result


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    mode = _Capture(cuda_graph)
    launches = [(triton_launch, "start"), (reference, "add_noise_from")]
    recorded = [partial(mode.launch, getattr(*launch)) for launch in launches]
    with (
        mock.patch.object(torch.cuda, "is_initialized", return_value=True),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        mock.patch.object(*launches[0], recorded[0]),
        mock.patch.object(*launches[1], recorded[1]),
        # Code that may look at a CPU tensor's values must take its GPU branch. Keys stay behind.
        mock.patch.object(torch.Tensor, "is_cpu", property(_is_key)),
        torch.random.fork_rng(devices=[]),
        mode,
    ):
        yield


def _add_noise_from(tensors, header):
    bands = header[8:].view(-1, 6)[: header[7]]
    earlier = [(band[:5], band.view(torch.float64)[5].item()) for band in bands]
    cpu.add_noise(tensors, *header[5:7].view(torch.float64).tolist(), header[:5], 0, earlier)


def install(monkeypatch):
    """An interpreted noise kernel takes a second, so a test that wants one asks for Triton."""
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "reference")
    monkeypatch.setattr(reference, "add_noise_from", _add_noise_from, raising=False)
    monkeypatch.setattr(reference, "keystream", cpu.keystream)
    monkeypatch.setattr(capture.GraphRecorder, "takes", staticmethod(lambda device: True))
    for name in ("Stream", "stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, _Stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", graph)


class _Stream(contextlib.nullcontext):
    def wait_stream(self, other):
        pass
