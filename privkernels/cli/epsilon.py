"""`privkernels epsilon`: what a run would spend, and how to spend a budget best."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import arg

if TYPE_CHECKING:
    from ..dp.accounting.correlation import Plan

EPOCHS = 10
FEWEST_STEPS, MOST_PER_EPOCH = 50, 512  # of the batch sizes that are compared
NEARLY = 1.1  # more steps are preferred while the error is within this factor of the least


@dataclass
class Epsilon:
    """Computes ε from the noise, the noise from ε, or the best batch size for a budget."""

    noise_multiplier: Annotated[float | None, arg(aliases=["--sigma"])] = None
    """The noise's standard deviation divided by the clip norm. Give this or --epsilon."""
    epsilon: float | None = None
    """The target ε. Give this or --noise-multiplier."""
    delta: float = 1e-5
    """The chance that the bound ε fails."""
    sample_rate: float | None = None
    """The chance that a step uses a given unit. Give this, or --batch-size and --dataset-size."""
    batch_size: int | None = None
    """The average number of units in a step. If you give only --dataset-size and --epsilon, the
    command compares batch sizes and recommends one."""
    dataset_size: Annotated[int | None, arg(aliases=["--units"])] = None
    """The number of units: rows, or people."""
    steps: int | None = None
    """The number of steps. Give this or --epochs. A comparison takes 10 epochs by default."""
    epochs: float | None = None
    """The number of passes over the training data."""
    accountant: Literal["pld", "rdp"] = "pld"
    """How ε is computed. `pld` gives the tighter bound."""
    noise: Literal["independent", "correlated", "auto"] | None = None
    """The kind of noise. By default independent, or auto when batch sizes are compared."""
    bands: int | None = None
    """The number of bands, from `correlation` in the run's metrics. Needed only with
    --noise-multiplier and correlated noise."""
    decay: float | None = None
    """The decay, from `correlation` in the run's metrics. Needed together with --bands."""
    plot: str | None = None
    """A new .png, .svg or .pdf file for the comparison's errors against the batch size."""

    def run(self) -> dict[str, Any]:
        from ..dp.accounting.calculators import check_target

        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either --noise-multiplier or --epsilon")
        check_target(1 if self.epsilon is None else self.epsilon, self.delta)
        if not 0 <= (self.epochs or 0) < math.inf or not 0 <= (self.steps or 0) <= 10**18:
            raise ValueError("--epochs and --steps must be at least 0")
        if self.epsilon is None and self.noise == "auto":
            raise ValueError(
                "--noise auto needs --epsilon, since it chooses the noise for a budget"
            )
        needs_bands = self.epsilon is None and self.noise == "correlated"
        if any((value is not None) != needs_bands for value in (self.bands, self.decay)):
            raise ValueError(
                "give --bands and --decay if, and only if, you give --noise correlated with "
                "--noise-multiplier, since its ε depends on them"
            )
        has_batch = self.sample_rate is not None or self.batch_size is not None
        if self.epsilon and self.dataset_size and not has_batch:
            return self._compared(self.epsilon, self.dataset_size)
        if self.plot:
            raise ValueError(
                "--plot draws a comparison: give --dataset-size and --epsilon, and leave out "
                "--batch-size and --sample-rate"
            )
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either --steps or --epochs")
        if self.sample_rate is not None and self.batch_size is None:
            rate = self.sample_rate
        elif self.sample_rate is None and self.batch_size and self.dataset_size:
            rate = self.batch_size / self.dataset_size
        else:
            raise ValueError("give either --sample-rate, or --batch-size and --dataset-size")
        if not 0 < rate <= 1:
            raise ValueError("the sample rate must be above 0 and at most 1")
        noise, per_epoch = self.noise or "independent", 1 / rate
        if noise != "independent":  # an epoch has a step for each bin
            per_epoch = math.ceil(per_epoch - 1e-9)
        steps = math.ceil(self.epochs * per_epoch - 1e-9) if self.epochs is not None else self.steps
        return self._answer(rate, steps or 0, noise)

    def _plan(self, rate: float, steps: int, noise: str) -> tuple["Plan", float]:
        from ..dp.accounting import Accountant, planning
        from ..dp.accounting.correlation import Correlation, Plan
        from ..ops import _checks as check

        spent = planning.after(Accountant(self.accountant), self.delta)
        per_epoch = math.ceil(1 / rate - 1e-9)
        if self.epsilon is None:
            check.non_negative("noise_multiplier", sigma := self.noise_multiplier or 0.0)
            plan = Plan(sigma, rate, steps)
            if noise == "correlated":
                planning.check_length(max(steps, per_epoch))
                plan = Plan(
                    sigma,
                    1 / per_epoch,
                    steps,
                    Correlation(per_epoch, self.bands or 0, self.decay or 0),
                )
        else:
            check.positive("steps" if self.epochs is None else "epochs", steps)
            sizes = {"rate": rate, "per_epoch": per_epoch, "steps": steps}
            plan = planning.plan(noise, spent, epsilon=self.epsilon, delta=self.delta, **sizes)  # type: ignore[arg-type]
        return plan, spent(plan)

    def _answer(self, rate: float, steps: int, noise: str) -> dict[str, Any]:
        plan, epsilon = self._plan(rate, steps, noise)
        found = {"epsilon": epsilon, "delta": self.delta, **plan.figures(), "steps": steps}
        return found | {"accountant": self.accountant, "error": plan.error()}

    def _compared(self, epsilon: float, units: int) -> dict[str, Any]:
        """Recommends a batch size. Its measure is the accumulated noise divided by the accumulated
        gradient, assuming that all the examples' gradients point the same way."""
        from ..dp.accounting import planning
        from ..report import plots
        from ..runtime import storage

        epochs = math.ceil(EPOCHS if self.epochs is None else self.epochs)
        if self.steps is not None or units < 1 or not 1 <= epochs <= 10**4:
            raise ValueError(
                "a comparison takes a positive --dataset-size, and up to 10,000 --epochs"
            )
        path = storage.new_file(self.plot, "") if self.plot else None
        if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError("--plot must name a .png, .svg or .pdf file")
        rows: list[dict[str, Any]] = []
        for power in range(min(units, MOST_PER_EPOCH).bit_length()):
            count = 2**power  # of steps in an epoch
            plans = []
            if self.noise != "correlated":
                plans.append(self._plan(1 / count, count * epochs, "independent")[0])
            if self.noise != "independent":
                plans.append(planning.estimate(count, count * epochs, epsilon, self.delta))
            for plan in plans:
                own = {
                    "batch_size": math.ceil(units / count),
                    "steps": plan.steps,
                    "noise": plan.noise,
                }
                rows.append(
                    own | {"noise_multiplier": plan.sigma, "error": plan.error() / (units * epochs)}
                )
        enough = [r for r in rows if r["steps"] >= min(FEWEST_STEPS, rows[-1]["steps"])]
        least = min(row["error"] for row in enough)
        best = max((r for r in enough if r["error"] <= NEARLY * least), key=lambda r: r["steps"])
        answer = self._answer(epochs / best["steps"], best["steps"], self.noise or "auto")
        answer |= {
            "batch_size": best["batch_size"],
            "epochs": epochs,
            "error": answer["error"] / (units * epochs),
        }
        if path:
            series = {
                noise: [(r["batch_size"], r["error"]) for r in rows if r["noise"] == noise]
                for noise in dict.fromkeys(row["noise"] for row in rows)
            }
            series["recommended"] = [(answer["batch_size"], answer["error"])]
            plots.trade_off("batch size", "noise over signal", series).savefig(path)
        return answer | ({"plot": str(path)} if path else {}) | {"choices": rows}
