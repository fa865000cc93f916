"""PKD beside no teacher, KD and OFA-KD at equal time: the tables of docs/pkd.md.

python experiments/pkd.py CIFAR10-TRAIN.npz CIFAR10-TEST.npz OUT
"""

import math
import statistics
from functools import cache
from pathlib import Path
from typing import Any

import tyro
from shared import cifar_subset, in_memory, kept, name_of, network, print_table, spread, trained

import privkernels as pk

EPOCHS, SEEDS = 15, range(3)
TEACHERS: dict[str, dict[str, Any]] = {
    "pretrained": {
        "model": "timm:resnet18.a1_in1k", "resolution": 64, "epochs": 2, "lr": 1e-3,
        "batch_size": 64, "micro_batch_size": 64,
    },
    "scratch": {
        "model": "convnet", "epochs": 12, "lr": 1e-2, "augment": True, "micro_batch_size": 128,
    },
}  # fmt: skip
CASES = [("pretrained", "small"), ("pretrained", "transformer"), ("scratch", "small")]
RATES = {"small": (1e-2, 3e-2), "transformer": (3e-3, 1e-2)}
# Each is tuned over the two rates, and then over the values of its own main setting.
METHODS: dict[str, tuple[Any, dict[str, Any], str, tuple[float, float]]] = {
    "PKD, hinted": (pk.PKDConfig, {}, "hint_weight", (30, 10)),
    "PKD, paper": (pk.PKDConfig, {"variant": "paper"}, "stage_share", (0.4, 0.2)),
    "KD": (pk.KDConfig, {}, "temperature", (4, 8)),
    "OFA-KD": (pk.KDConfig, {"loss": "ofa"}, "temperature", (1, 4)),
    "no teacher": (pk.PlainConfig, {}, "label_smoothing", (0.1, 0.3)),
}
STAGED = {"variant": "hinted", "stage_share": 0.27}
ABLATIONS: dict[str, dict[str, Any]] = {
    "hinted": {},
    "hints in every step": {"hint_share": 1.0},
    "with stages, forward": STAGED,
    "with stages, reverse": STAGED | {"order": "reverse"},
    "with stages, simultaneous": STAGED | {"order": "simultaneous"},
    "last-layer features": {"features": "last"},
    "teacher cut by resolution": {"partition": "resolution"},
    "teacher cut and paired by CKA": {"partition": "cka", "pairing": "cka"},
    "one to one": {"variant": "hinted", "one_to_one": True, "partition": "cka", "pairing": "cka"},
    "with DKD": {"loss": "dkd"},
}


def main(train: Path, test: Path, out: Path, /) -> None:
    data = cifar_subset(train, out / "train.npz", slice(4000))
    held_out = {
        "test": cifar_subset(test, out / "test.npz", slice(2500)),
        "validation": cifar_subset(test, out / "validation.npz", slice(2500, None)),
    }

    def run(case: tuple[str, str], kind: Any, part: str, **options: Any) -> dict[str, Any]:
        own = {"data": data, "test_data": held_out[part], "model": network(case[1])}
        own |= {"epochs": EPOCHS, "batch_size": 64, "micro_batch_size": 128} | options
        if kind is not pk.PlainConfig:
            own |= {"teacher": str(out / case[0]), "teacher_cache": str(out / "cache")}

        def timed() -> dict[str, Any]:
            cached = len([*out.glob("cache/*")])
            found = in_memory(kind(**own))
            # The teacher's one pass costs every method the same, so no run's time includes it.
            return found if cached == len([*out.glob("cache/*")]) else in_memory(kind(**own))

        teacher = () if kind is pk.PlainConfig else case[:1]
        name = name_of(*teacher, case[1], kind.method, part, **options)
        return kept(out / "runs" / f"{name}.json", timed)

    @cache
    def tuned(student: str, method: str) -> tuple[dict[str, Any], float]:
        """Its settings, and its seconds."""
        kind, fixed, knob, (usual, other) = METHODS[method]

        def trial(settings: dict[str, Any]) -> dict[str, Any]:
            return run(("pretrained", student), kind, "validation", **settings)

        grid = [fixed | {"lr": lr, knob: usual} for lr in RATES[student]]
        grid += [max(grid, key=lambda own: trial(own)["test_accuracy"]) | {knob: other}]
        best = max(grid, key=lambda own: trial(own)["test_accuracy"])
        return best, statistics.median(trial(own)["seconds"] for own in grid)

    for case in CASES:
        config = pk.PlainConfig(
            data=str(train), test_data=held_out["validation"], bfloat16=True,
            out=str(out / case[0]), **TEACHERS[case[0]],
        )  # fmt: skip
        print(case, f"The teacher's validation accuracy is {trained(config)['test_accuracy']:.1%}.")
        table, budget = [], tuned(case[1], "PKD, hinted")[1]
        for method, (kind, *_) in METHODS.items():
            settings, seconds = tuned(case[1], method)
            # No method gets less time than the hinted one, or fewer epochs.
            epochs = max(EPOCHS, math.ceil(EPOCHS * budget / seconds))
            rows = [run(case, kind, "test", **settings, epochs=epochs, seed=s) for s in SEEDS]
            figures = spread(rows, "test_accuracy"), spread(rows, "seconds", 1, 0)
            table.append([method, name_of(**settings), str(epochs), *figures])
        print_table(["", "settings", "epochs", "accuracy %", "seconds"], table)
    best, table = tuned("small", "PKD, hinted")[0] | {"epochs": EPOCHS}, []
    for name, options in ABLATIONS.items():
        rows = [run(CASES[0], pk.PKDConfig, "test", **best | options, seed=s) for s in SEEDS[:2]]
        table.append([name, spread(rows, "test_accuracy")])
    print_table(["", "accuracy %"], table)


if __name__ == "__main__":
    tyro.cli(main)
