"""Draws the README's plot from the tables of docs/gpu.md and docs/benchmarks.md.

Run `python bench/plot_steps.py` after a figure in either table has changed.
"""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
GRAPHED, EAGER, OPACUS = "privkernels in a CUDA graph", "privkernels", "Opacus, its faster mode"
COLOURS = {GRAPHED: "#0b3d66", EAGER: "#3d8fd1", OPACUS: "#b0b7bd"}


def table(page: str, column: str) -> list[dict[str, str]]:
    """The rows of the page's first table that has this column."""
    blocks = (DOCS / page).read_text().split("\n\n")
    lines = next(block for block in blocks if f"| {column} |" in block).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def best_ratio(row: dict[str, str], columns: list[str]) -> float:
    return min(float(row[name].removesuffix("×")) for name in columns if row[name].endswith("×"))


def draw(axes: Axes, title: str, rows: list[dict[str, str]], series: dict[str, list[str]]) -> None:
    width = 0.84 / len(series)
    for index, (name, columns) in enumerate(series.items()):
        places = [place + (index - (len(series) - 1) / 2) * width for place in range(len(rows))]
        ratios = [best_ratio(row, columns) for row in rows]
        bars = axes.bar(places, ratios, 0.95 * width, color=COLOURS[name], label=name)
        axes.bar_label(bars, fmt="%.2f×", fontsize=8.5)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="a step without privacy")
    axes.set_xticks(range(len(rows)), [row["model"].split()[0].strip(",") for row in rows])
    axes.set_title(title, fontsize=10)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    gpu, cpu = figure.subplots(1, 2, sharey=True)
    draw(
        gpu,
        "One NVIDIA H200, bfloat16",
        table("gpu.md", "Opacus, hooks"),
        {GRAPHED: ["graphed"], EAGER: ["private"], OPACUS: ["Opacus, hooks", "Opacus, ghost"]},
    )
    draw(
        cpu,
        "Two cores of an AMD EPYC (Zen 5), float32",
        table("benchmarks.md", "Opacus hooks"),
        {EAGER: ["privkernels"], OPACUS: ["Opacus hooks", "Opacus ghost"]},
    )
    gpu.set_ylabel("time of a private step\n(lower is better)")
    figure.legend(*gpu.get_legend_handles_labels(), loc="outside upper center", ncols=4).set(
        frame_on=False
    )
    figure.savefig(DOCS / "steps.png", dpi=110)
