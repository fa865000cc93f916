"""A job of gpu_check.py: `gpu_language.py JOB DEVICE`. It runs TRL's SFTTrainer with and without
privacy, on rows of lognormal length."""

import dataclasses
import functools

from gpu_check import report
from gpu_jobs import DEVICE, JOB, REAL, attempt, await_turn, free_the_card, verdict

from privkernels.bench import language
from privkernels.dp.packed import PackedModel

# Real tokens a second, over the rival's.
GOALS = {"private": ("stock", 2.0), "private at its best": ("stock at its best", 0.95)}
SMALL = language.Case(
    width=128,
    inner=128,
    depth=1,
    heads=(2, 1),
    vocabulary=64,
    median=12,
    longest=32,
    accumulation=1,
    bfloat16=REAL,
)
SECONDS = 8 if REAL else 1e-9


def check_packing() -> None:
    """The probe compares flash attention and the Triton kernels with one row run alone."""
    for rank in (2, 0):
        case = dataclasses.replace(SMALL, lora_rank=rank)
        obstacle = PackedModel(case.model(DEVICE), 256).obstacle()
        what = f"no padding, {'LoRA' if rank else 'all weights'}"
        report(JOB, what, "failed" if obstacle else "ok", why=obstacle or "")


def main() -> None:
    case = language.GPU_CASES[JOB.removeprefix("sft: ")] if REAL else SMALL
    contend = functools.partial(language.contend, case=case, seconds=SECONDS, device=DEVICE)
    with attempt("no padding"):
        check_packing()
    await_turn()
    for name, (rival, goal) in GOALS.items():
        with attempt(name):
            theirs = contend(rival)
            report(JOB, rival, "ok", **{key: round(value) for key, value in theirs.items()})
            free_the_card()
            ours = contend(name)
            ratio = ours["tokens_per_second"] / theirs["tokens_per_second"]
            met = ratio >= goal and (rival != "stock" or ours["peak_mb"] <= theirs["peak_mb"])
            figures = {key: round(value) for key, value in ours.items()}
            report(JOB, name, verdict(met), **figures, times_rival=round(ratio, 2), goal=goal)
        free_the_card()


if __name__ == "__main__":
    main()
