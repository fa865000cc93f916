"""TRL's SFTTrainer with privacy, beside the stock one and a plain loop that pads nothing.

Every contender gets a random Llama and rows of lognormal length. Only real tokens are counted.
"""

import contextlib
import dataclasses
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..dp.packed.model import MOST_TOKENS
from ..models import packing
from ..models.pretrained import require
from ..runtime.ranks import ALONE
from . import measure

WARM_UP, ROWS = 1, 4096


@dataclasses.dataclass(frozen=True)
class Case:
    width: int = 256
    inner: int = 704
    depth: int = 4
    heads: tuple[int, int] = (4, 4)  # of queries, and of keys
    vocabulary: int = 16_000
    lora_rank: int = 8  # 0 trains all weights
    median: int = 55  # tokens in a row
    longest: int = 256
    accumulation: int = 4  # of micro-batches of eight rows
    bfloat16: bool = False

    def model(self, device: torch.device) -> Any:
        hf = require("transformers", "hf")
        config = hf.LlamaConfig(
            vocab_size=self.vocabulary, hidden_size=self.width, intermediate_size=self.inner,
            num_hidden_layers=self.depth, num_attention_heads=self.heads[0],
            num_key_value_heads=self.heads[1], tie_word_embeddings=True, use_cache=False,
        )  # fmt: skip
        with device:
            dtype = torch.bfloat16 if self.bfloat16 else torch.float32
            model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
        if not self.lora_rank:
            return model
        peft = require("peft", "hf")
        settings = {"r": self.lora_rank, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    def rows(self) -> list[np.ndarray]:
        draws = np.random.default_rng(0)
        lengths = draws.lognormal(np.log(self.median), 0.7, ROWS).clip(8, self.longest).astype(int)
        return [draws.integers(2, self.vocabulary, (length,)) for length in lengths.tolist()]


CASES = {
    "lora": Case(),
    "all weights": Case(lora_rank=0),
    "lora, 128k words": Case(vocabulary=128_000),
}
_LARGE = Case(
    vocabulary=128_256, lora_rank=16, median=200, longest=1024, accumulation=8, bfloat16=True
)
GPU_CASES = {
    "1b, lora": dataclasses.replace(_LARGE, width=2048, inner=8192, depth=16, heads=(32, 8)),
    "8b, lora": dataclasses.replace(_LARGE, width=4096, inner=14336, depth=32, heads=(32, 8)),
}


class Meter:
    """Real tokens a second, after the warm-up. One thread of a CPU is timed by its own clock, which
    other work on the machine does not move."""

    def __init__(self, model: Any, seconds: float) -> None:
        self._device, self._seconds = model.device, seconds
        alone = self._device.type == "cpu" and torch.get_num_threads() == 1
        self._clock = time.process_time if alone else time.perf_counter
        self._tokens, self._steps, self._start, self.speed = list[torch.Tensor](), 0, 0.0, 0.0
        model.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, _: Any, __: Any, inputs: dict[str, Any]) -> None:
        self._tokens.append(inputs["attention_mask"].sum())

    def is_done(self) -> bool:
        """Call it after each step."""
        torch.get_device_module(self._device).synchronize(self._device)
        self._steps += 1
        if self._steps <= WARM_UP:
            self._tokens.clear()
            self._start = self._clock()
            return False
        elapsed = self._clock() - self._start
        self.speed = int(sum(self._tokens)) / elapsed
        return elapsed >= self._seconds


def _plain_loop(case: Case, model: Any, meter: Meter) -> None:
    """On packs of the private trainer's size, with the model's own logits."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    rows, draws, device = case.rows(), np.random.default_rng(1), model.device
    while True:
        drawn = [rows[row] for row in draws.integers(ROWS, size=8 * case.accumulation)]
        for part in packing.cut(np.array([*map(len, drawn)]), MOST_TOKENS[device.type], ALONE):
            pack = packing.Pack.of([np.stack([drawn[row]] * 2) for row in part], device)
            with packing.attention_within_rows(model):
                logits = model(**packing.inputs(pack)).logits
            F.cross_entropy(logits[0].float(), pack.targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if meter.is_done():
            return


def _trainer(
    case: Case, model: Any, meter: Meter, *, private: bool = False, **changes: Any
) -> None:
    from ..integrations.hf import private as made_private
    from ..integrations.privacy import Privacy

    hf, trl, tokenizers = (require(name, "hf") for name in ("transformers", "trl", "tokenizers"))

    class Stop(hf.TrainerCallback):  # type: ignore[name-defined]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = meter.is_done()

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    rows = [row.tolist() for row in case.rows()]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        args = trl.SFTConfig(
            folder, per_device_train_batch_size=8, gradient_accumulation_steps=case.accumulation,
            max_length=case.longest, bf16=case.bfloat16, use_cpu=model.device.type == "cpu",
            logging_strategy="no", save_strategy="no", report_to=[], disable_tqdm=True, **changes,
        )  # fmt: skip
        privacy = {"privacy": Privacy(noise_multiplier=0.6, accountant="rdp")} if private else {}
        (made_private(trl.SFTTrainer) if private else trl.SFTTrainer)(
            model, args, callbacks=[Stop()], **privacy,
            train_dataset=require("datasets", "hf").Dataset.from_dict({"input_ids": rows}),
            processing_class=tokenizer,
        ).train()  # fmt: skip


def _with_liger(case: Case, model: Any, meter: Meter, **changes: Any) -> None:
    """Its frozen RMSNorm, RoPE and SwiGLU. Both trainers fuse the head themselves."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    base = model.get_base_model() if case.lora_rank else model
    apply_liger_kernel_to_llama(model=base, fused_linear_cross_entropy=False)
    _trainer(case, model, meter, activation_checkpointing=False, **changes)


# Checkpointing is TRL's default. Liger patches transformers for good, so it comes last.
CONTENDERS: dict[str, Callable[[Case, Any, Meter], None]] = {
    "plain loop": _plain_loop,
    "stock": _trainer,
    "private": partial(_trainer, private=True),
    "private, no checkpoints": partial(_trainer, private=True, activation_checkpointing=False),
    "stock at its best": partial(_with_liger, train_sampling_strategy="group_by_length"),
    "private at its best": partial(_with_liger, private=True),
}


def contend(name: str, case: Case, seconds: float, device: torch.device) -> dict[str, float]:
    """Its tokens a second, and the most memory that it took beside the weights."""
    gc.collect()
    torch.manual_seed(0)
    meter = Meter(model := case.model(device), seconds)
    train, peak = partial(CONTENDERS[name], case, model, meter), 0
    # A CPU's tensors are counted by the profiler, which is too slow to be on in a timed run.
    if device.type == "cuda" or not seconds:
        peak = measure.peak_tensor_bytes(train, device) or 0
    else:
        train()
    weights = sum(p.nbytes for p in model.parameters())
    return {
        "tokens_per_second": meter.speed,
        "peak_mb": peak / 1e6,
        "weights_mb": weights / 1e6,
    }


def compare(case: Case, seconds: float, device: torch.device) -> dict[str, Any]:
    """The private trainer's time over the plain loop's, for the same tokens."""
    names = "plain loop", "private, no checkpoints"
    plain, private = (contend(name, case, seconds, device)["tokens_per_second"] for name in names)
    memory = contend(names[1], case, 0, device)
    return {
        "plain_tokens_per_s": plain,
        "private": plain / private,
        "private_peak_mb": memory["peak_mb"],
        "weights_mb": memory["weights_mb"],
    }
