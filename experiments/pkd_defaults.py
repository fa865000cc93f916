"""PKD beside KD on the same student, both with their defaults: a table of docs/pkd.md.

python experiments/pkd_defaults.py OUT --data DATA [--test-data TEST] --teacher NAME --students NAME
"""

from functools import partial
from pathlib import Path
from typing import Any

import tyro
from shared import in_memory, kept, name_of, print_table, spread, trained

import privkernels as pk


def main(
    out: Path,
    /,
    data: str,
    teacher: str,
    students: tuple[str, ...],
    test_data: str | None = None,
    augment: bool = False,
    seeds: int = 2,
) -> None:
    """The teacher trains for 12 epochs. `augment` is for it alone."""
    given: dict[str, Any] = {"data": data, "test_data": test_data}
    folder = str(out / "teacher")
    taught = trained(pk.PlainConfig(**given, model=teacher, epochs=12, augment=augment, out=folder))
    given |= {"teacher": folder, "teacher_cache": str(out / "cache")}

    def over_seeds(kind: Any, student: str) -> str:
        runs = [
            kept(
                out / name_of(kind.method, student, seed=seed),
                partial(in_memory, kind(**given, model=student, seed=seed)),
            )
            for seed in range(seeds)
        ]
        return spread(runs, "test_accuracy")

    accuracy = spread([taught], "test_accuracy")
    rows = [
        [student, accuracy, over_seeds(pk.KDConfig, student), over_seeds(pk.PKDConfig, student)]
        for student in students
    ]
    print_table(["student", "teacher", "KD", "PKD"], rows)


if __name__ == "__main__":
    tyro.cli(main)
