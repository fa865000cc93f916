"""The job of gpu_check.py that times the five methods: `gpu_methods.py JOB DEVICE`."""

from gpu_check import report
from gpu_jobs import DEVICE, JOB, REAL, attempt, await_turn, free_the_card, verdict

from privkernels.bench import methods


def main() -> None:
    names = list(methods.CASES) if REAL else ["infoscissors"]
    for name in names if REAL else ():
        with attempt(f"{name}, compilation"):
            methods.compare(name, 0, DEVICE)
    await_turn()
    for name in names:
        with attempt(name):
            row = methods.compare(name, 1.0 * REAL, DEVICE)
            figures = {k: round(v, 2) if isinstance(v, float) else v for k, v in row.items()}
            report(JOB, name, verdict(row["times_rival"] <= row["goal"]), **figures)
        free_the_card()


if __name__ == "__main__":
    main()
