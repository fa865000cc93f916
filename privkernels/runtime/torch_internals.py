"""Every private function and class of torch that we use, since any release may move one.

Where this torch lacks one, only the feature that needs it fails, and says so. Nothing here imports
dynamo, or any other module of ours.
"""

import importlib
from operator import attrgetter
from typing import Any, NoReturn

import torch


class _Missing:
    def __init__(self, path: str, feature: str) -> None:
        self._path, self._feature = path, feature

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self._feature} needs torch.{self._path}, which torch {torch.__version__} lacks. "
            "Upgrade privkernels, or install a version of torch that it supports."
        )

    def __getattr__(self, name: str) -> "_Missing":
        return _Missing(f"{self._path}.{name}", self._feature)


def _find(path: str, feature: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return _Missing(path, feature)


_OPS = "Calling an op"
_STEP = "A private step"
_CHECKS = "Checking a private model"
_COMPILE = "A private model under torch.compile"
_DEFERRED = "Building a model for sharding"
_SIMULATION = "The simulated GPU"

# __torch_function__ and dispatch
no_subclass_dispatch = _find("_C.DisableTorchFunctionSubclass", _STEP)
no_torch_function = _find("_C.DisableTorchFunction", _STEP)
with_torch_function = _find("_C._EnableTorchFunction", _STEP)
is_torch_function_enabled = _find("_C._is_torch_function_enabled", _STEP)
is_torch_function_mode_enabled = _find("_C._is_torch_function_mode_enabled", _OPS)
current_function_mode = _find("overrides._get_current_function_mode", _STEP)
without_current_function_mode = _find("overrides._pop_mode_temporarily", _STEP)
disabled_torch_function = _find("_C._disabled_torch_function_impl", _DEFERRED)
dispatch_modes = _find("_C._len_torch_dispatch_stack", _OPS)
get_dispatch_mode = _find("_C._get_dispatch_mode", _STEP)
DispatchModeKey = _find("_C._TorchDispatchModeKey", _STEP)
TorchDispatchMode = _find("utils._python_dispatch.TorchDispatchMode", _DEFERRED)
no_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", _DEFERRED)
below_autograd = _find("_C._AutoDispatchBelowAutograd", _OPS)
is_tracing = _find("_C._is_tracing", _OPS)
pytree = _find("utils._pytree", "A nested argument")

# Autograd
any_requires_grad = _find("_C._any_requires_grad", _OPS)
sequence_number = _find("autograd._get_sequence_nr", _STEP)
current_autograd_node = _find("_C._current_autograd_node", "A loss on several calls of a model")
is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled", _STEP)
saved_tensors_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _STEP)
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", "A loss over tokens")

# torch.func
are_transforms_active = _find("_C._are_functorch_transforms_active", _OPS)
no_transforms = _find("_C._DisableFuncTorch", "An op under torch.func")
functorch = _find("_C._functorch", "An op under torch.func")

# Precision and determinism
no_autocast = _find("_C._DisableAutocast", _STEP)
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled", _STEP)
get_fp32_precision = _find("_C._get_fp32_precision_getter", _OPS)
set_fp32_precision = _find("_C._set_fp32_precision_setter", _OPS)
get_cudnn_enabled = _find("_C._get_cudnn_enabled", _CHECKS)
set_cudnn_enabled = _find("_C._set_cudnn_enabled", _CHECKS)
get_cudnn_benchmark = _find("_C._get_cudnn_benchmark", "PD-SGD")
set_cudnn_benchmark = _find("_C._set_cudnn_benchmark", "PD-SGD")
set_deterministic = _find("_C._set_deterministic_algorithms", "PD-SGD")

# Operations
foreach_add_ = _find("_foreach_add_", _STEP)
foreach_copy_ = _find("_foreach_copy_", _STEP)
foreach_div_ = _find("_foreach_div_", _STEP)
foreach_mul = _find("_foreach_mul", "A step in a CUDA graph")
foreach_zero_ = _find("_foreach_zero_", _STEP)
assert_async = _find("_assert_async", _OPS)
grouped_mm = _find("_grouped_mm", "A mixture of experts")
pack_padded_sequence = _find("_pack_padded_sequence", "A recurrent layer")
pad_packed_sequence = _find("_pad_packed_sequence", "A recurrent layer")
has_storage = _find("_C._has_storage", _STEP)
TensorBase = _find("_C.TensorBase", _CHECKS)
save_to_archive = _find("serialization._save", "Saving a figure from a private batch")

# The base classes of layers
BatchNorm = _find("nn.modules.batchnorm._BatchNorm", _CHECKS)
InstanceNorm = _find("nn.modules.instancenorm._InstanceNorm", _CHECKS)
NormBase = _find("nn.modules.batchnorm._NormBase", _CHECKS)

# Dynamo
eval_frame = _find("_C._dynamo.eval_frame", _STEP)
disable_dynamo = _find("_disable_dynamo", _COMPILE)

# The dispatcher's tables
DispatchKey = _find("_C.DispatchKey", _SIMULATION)
DispatchKeySet = _find("_C.DispatchKeySet", _SIMULATION)
without_dispatch_keys = _find("_C._ExcludeDispatchKeyGuard", _SIMULATION)
registered_for_key = _find("_C._dispatch_get_registrations_for_dispatch_key", _SIMULATION)
storage_from_pointer = _find("_C._construct_storage_from_data_pointer", _SIMULATION)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def dynamo(part: str = "") -> Any:
    """Imports it or one of its modules, which takes a second."""
    return importlib.import_module(f"torch._dynamo.{part}".rstrip("."))


def graph_break(message: str) -> None:
    """While dynamo traces."""
    torch._dynamo.graph_break(msg=message)
