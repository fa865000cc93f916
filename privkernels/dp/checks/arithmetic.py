"""The arithmetic under which a model is checked."""

import contextlib
from collections.abc import Iterator

from ...runtime import torch_internals

_SWITCHES = (("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn"))


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Turns off TF32 and its like, whose rounding differs by batch size as if examples mixed.
    Autocast stays as it is, since it decides which operations run.

    cuDNN goes off altogether: its TF32 switch cannot be put back as it was, it tunes itself for
    each new shape, and its recurrent layers have no backward pass in eval mode.
    """
    read, write = torch_internals.get_fp32_precision, torch_internals.set_fp32_precision
    rough = {s: mode for s in _SWITCHES if (mode := read(*s)) not in ("ieee", "none")}
    cudnn = torch_internals.get_cudnn_enabled()
    try:
        torch_internals.set_cudnn_enabled(False)
        for switch in rough:
            write(*switch, "ieee")
        yield
    finally:
        torch_internals.set_cudnn_enabled(cudnn)
        for switch, mode in rough.items():
            write(*switch, "none")  # which inherits
            if read(*switch) != mode:
                write(*switch, mode)
