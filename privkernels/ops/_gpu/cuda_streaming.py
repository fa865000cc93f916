from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ... import _cuda  # type: ignore[attr-defined]
from .streaming import Streaming
from .table import AddressTable

CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def _launch(
    kernel: Callable[..., None], table: AddressTable, rows: int, extra: Tensor | None
) -> None:
    device = table.words.device
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    dtypes, address = (
        [CODES[dtype] for dtype in table.dtypes],
        0 if extra is None else extra.data_ptr(),
    )
    kernel(device.index or 0, stream, table.words.data_ptr(), table.blocks, rows, dtypes, address)


streaming = Streaming(
    partial(_launch, _cuda.row_sums), partial(_launch, _cuda.noised_sums), block=4096, align=1
)


def try_launch(device: torch.device) -> None:
    """Raises if the driver cannot load the kernels."""
    streaming.sq_norms([torch.ones(1, 1, dtype=torch.float32, device=device)])
