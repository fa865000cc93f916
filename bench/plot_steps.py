"""Draws the README's plot.

privkernels bench --suite steps --seconds 25 | python bench/plot_steps.py docs/steps.png
"""

import json
import sys

from matplotlib.figure import Figure

NAMES = {"mlp": "MLP", "wrn-16-4": "WRN-16-4", "vit": "ViT", "gpt": "GPT"}

if __name__ == "__main__":
    results = json.load(sys.stdin)["results"]
    figure = Figure(figsize=(7, 2.5), layout="constrained")
    axes, places = figure.subplots(), range(len(results))
    series = {
        "privkernels": ("#1b6ca8", [row["private"] for row in results]),
        "Opacus, its better mode": (
            "#b0b7bd",
            [min(filter(None, (row["opacus_hooks"], row["opacus_ghost"]))) for row in results],
        ),
    }
    for offset, (name, (colour, ratios)) in zip((-0.2, 0.2), series.items(), strict=True):
        bars = axes.bar([p + offset for p in places], ratios, 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f×")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="a plain step")
    axes.set_xticks(places, [NAMES[row["case"]] for row in results])
    axes.set_ylabel("time of a DP-SGD step")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(sys.argv[1], dpi=110)
