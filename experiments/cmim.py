"""CMIM and its rivals against the distillation audit: the tables of docs/cmim.md.

python experiments/cmim.py CIFAR100.npz CIFAR10.npz OUT [--parts fitted pretrained ...]
"""

from pathlib import Path
from typing import Any

import numpy as np
import tyro
from shared import cifar_subset, in_memory, kept, name_of, network, print_table, spread, trained

import privkernels as pk

PARTS = ("tuning", "fitted", "pretrained", "augmented", "rivals")
RECIPE = {"weight_decay": 0.05, "bfloat16": True, "micro_batch_size": 256}
TEACHER = RECIPE | {"model": network("teacher"), "epochs": 25, "batch_size": 128, "lr": 5e-3}
PRETRAINED = {
    "model": "timm:resnet18.a1_in1k", "resolution": 64, "epochs": 8, "lr": 2e-3,
    "micro_batch_size": 128,
}  # fmt: skip
TEACHERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "plain": (pk.PlainConfig, {}),
    "CMIM": (pk.CMIMConfig, {"powers": 10}),
}
HEADER = ["teacher", "accuracy %", "margin", "95% interval", "floor", "best attack", "verdict"]


def cells(found: dict[str, Any]) -> list[str]:
    margin, floor = (f"{100 * found[key]:+.1f}" for key in ("margin", "floor"))
    interval = " to ".join(f"{100 * end:+.1f}" for end in found["margin_interval"] or ())
    return [margin, interval, floor, found["best_attack"], found["verdict"]]


class Experiment:
    def __init__(self, data: Path, foreign: Path, out: Path) -> None:
        self.data, self.out, self.validation = str(data), out, out / "validation.npz"
        self.foreign = cifar_subset(foreign, out / "foreign.npz", slice(10_000))
        if not self.validation.exists():
            with np.load(data) as arrays:
                x, y = arrays["x_train"], arrays["y_train"]
            parts = {"x_train": x[:-1500], "y_train": y[:-1500]}
            np.savez(self.validation, **parts, x_test=x[-1500:], y_test=y[-1500:])
        self.student = {"epochs": 12, "batch_size": 64}
        grid = [(lr, smoothing) for lr in (3e-3, 1e-2) for smoothing in (0.1, 0.3, 0.6)]
        self.student["lr"], self.smoothing = max(grid, key=self._baseline)
        print(f"Students: {self.student}, smoothing {self.smoothing}")

    def _baseline(self, setting: tuple[float, float]) -> float:
        """The attacks then take the rate that suits the baseline."""
        config = pk.PlainConfig(
            **RECIPE, **self.student, data=str(self.validation), model=network("student"),
            lr=setting[0], label_smoothing=setting[1],
        )  # fmt: skip
        path = self.out / f"{name_of('baseline', *setting)}.json"
        return kept(path, lambda: in_memory(config))["test_accuracy"]

    def teacher(self, kind: Any, seed: int = 0, **options: Any) -> dict[str, Any]:
        out = str(self.out / name_of(kind.method, seed, **options))
        config = kind(**TEACHER | {"data": self.data} | options, seed=seed, out=out)
        return trained(config) | {"run": out}

    def audit(self, teacher: dict[str, Any], **options: Any) -> dict[str, Any]:
        own = {"student": network("student"), "smoothing": self.smoothing, **self.student} | options
        return pk.audit_distillation(teacher["run"], cache=self.out / "students", **own)

    def tuning(self) -> None:
        table, (kind, usual) = [], TEACHERS["CMIM"]
        trials = [(kind, usual | own) for own in ({}, {"cmi_weight": 1}, {"beta": 0.4})]
        for kind, options in [TEACHERS["plain"], *trials]:
            teacher = self.teacher(kind, data=str(self.validation), **options)
            found = self.audit(teacher, protocol="paper", attacks=["kd_4"], seeds=1)
            name, accuracy = name_of(kind.method, **options), spread([teacher], "test_accuracy")
            table.append([name, accuracy, f"{teacher['cmi']:.2f}", cells(found)[0]])
        print_table(["teacher", "validation accuracy %", "cmi", "KD's margin"], table)

    def fitted(self) -> None:
        margins, answers = [], []
        for name, (kind, options) in TEACHERS.items():
            rows = [self.teacher(kind, seed, **options) for seed in range(2)]
            same = self.audit(rows[0], protocol="paper")
            less = self.audit(rows[0], protocol="less-data", epochs=24)
            margins += [
                [f"{name}, {protocol}", spread(rows, "test_accuracy"), *cells(found)]
                for protocol, found in (("paper", same), ("less data", less))
            ]
            foreign = self.audit(
                rows[0],
                queries=self.foreign,
                unlabelled=True,
                attacks=["knockoff", "kd_4"],
                seeds=2,
            )
            shares = "teacher_fit", "teacher_calibration_error", "teacher_test_confidence"
            answers.append([
                name, spread(rows, "cmi", 1, 2), *(spread([same], key) for key in shares),
                spread([foreign], "teacher_confidence"),
                spread([foreign["students"]["top_answer"]], "accuracy"), *cells(foreign)[:2],
            ])  # fmt: skip
            print(name, "baseline", same["students"]["label_smoothing"]["by_seed"], flush=True)
        print_table(HEADER, margins)
        header = [
            "cmi",
            "fit %",
            "ECE %",
            "confidence %",
            "on foreign %",
            "top answers %",
            "margin",
        ]
        print_table(["teacher", *header, "95% interval"], answers)

    def pretrained(self) -> None:
        table = []
        for name, (kind, options) in TEACHERS.items():
            teacher = self.teacher(kind, **options, **PRETRAINED)
            found = self.audit(teacher, protocol="paper")
            shares = (spread([found], key) for key in ("teacher_fit", "teacher_calibration_error"))
            table.append([name, spread([teacher], "test_accuracy"), *cells(found), *shares])
        print_table([*HEADER, "fit %", "ECE %"], table)

    def augmented(self) -> None:
        table = []
        for name, (kind, options) in TEACHERS.items():
            teacher = self.teacher(kind, **options, augment=True, epochs=45)
            found = self.audit(teacher, protocol="paper", attacks=["kd_views"], epochs=16)
            fit = spread([found], "teacher_fit")
            table.append([name, spread([teacher], "test_accuracy"), *cells(found), fit])
        print_table([*HEADER, "fit %"], table)

    def rivals(self) -> None:
        plain, table = self.teacher(pk.PlainConfig), []
        for name, teacher, defence in (
            ("label smoothing", self.teacher(pk.PlainConfig, label_smoothing=0.3), "none"),
            ("Stingy Teacher", plain, "stingy"),
            ("reverse sigmoid", plain, "reverse-sigmoid"),
        ):
            found = self.audit(teacher, protocol="paper", attacks=["kd_4", "dkd"], defence=defence)
            table.append([name, spread([teacher], "test_accuracy"), *cells(found)])
        print_table(HEADER, table)


def main(data: Path, foreign: Path, out: Path, /, parts: tuple[str, ...] = PARTS) -> None:
    experiment = Experiment(data, foreign, out)
    for part in parts:
        getattr(experiment, part)()


if __name__ == "__main__":
    tyro.cli(main)
