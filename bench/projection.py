"""Projects the published DP-Cap run onto 128 GPUs from counted operations and bytes. No timing.

python bench/projection.py
"""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from privkernels.models.vision import SIZES, Captioner

GPUS, BATCH, STEPS, MICRO_BATCH = 128, 1_310_720, 5708, 128
VOCABULARY, TOKENS = 30_522, 40
# Assumed: an H100's nominal rates, 400 Gb/s of network for each GPU, and a 224-pixel JPEG.
FLOPS, MEMORY, NETWORK, JPEG = 989e12, 3.35e12, 50e9, 25e3
SHARES_OF_PEAK = (0.4, 0.2)


def counted(size: str) -> dict[str, float]:
    """For one example, in bfloat16."""
    counts = dict.fromkeys(("norm operations", "layer bytes", "norm bytes"), 0.0)

    def note(layer: nn.Module, _: object, output: torch.Tensor) -> None:
        outputs, inputs = len(layer.weight), layer.weight[0].numel()
        tokens = output.numel() / outputs
        stored, factors = inputs * outputs, tokens * (inputs + outputs)
        # The engine's choice. A ghost norm needs half of two Gram matrices; a stored gradient is
        # the layer's usual product, but is written once and read twice in float32.
        counts["norm operations"] += tokens * factors if stored > factors else 2 * stored
        counts["norm bytes"] += 2 * factors if stored > factors else 12 * stored
        counts["layer bytes"] += 3 * 2 * factors  # the operands of its three products

    with torch.device("meta"):
        model = Captioner(SIZES[size], VOCABULARY, TOKENS)
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(note)
        side = SIZES[size].side
        with FlopCounterMode(display=False) as counter:
            logits = model(torch.empty(1, 3, side, side), torch.zeros(1, TOKENS - 1).long())
            logits.sum().backward()
    parameters = sum(p.numel() for p in model.parameters())
    return {**counts, "operations": counter.get_total_flops(), "parameters": parameters}


def row(size: str) -> list[str]:
    count, examples = counted(size), BATCH / GPUS
    operations = examples * (count["operations"] + count["norm operations"])
    gradient = 4 * count["parameters"]
    # Each micro-batch reads the weights twice and adds to the sums; then come noise and AdamW.
    moved = examples * (count["layer bytes"] + count["norm bytes"])
    moved += gradient * (5 * examples / MICRO_BATCH + 9)
    sent = 2 * gradient * (GPUS - 1) / GPUS  # a ring all-reduce
    # Nothing is taken to overlap.
    steps = [operations / (s * FLOPS) + moved / MEMORY + sent / NETWORK for s in SHARES_OF_PEAK]
    return [
        size,
        f"{count['operations'] / 1e9:.0f} + {count['norm operations'] / 1e9:.1f}",
        f"{operations / 1e12:.0f}",
        f"{moved / 1e9:.0f}",
        f"{sent / 1e9:.2f}",
        " to ".join(f"{seconds:.1f}" for seconds in steps),
        " to ".join(f"{STEPS * seconds / 3600:.1f}" for seconds in steps),
        f"{examples / steps[0]:.0f} ({examples * JPEG / steps[0] / 1e6:.0f} MB)",
    ]


if __name__ == "__main__":
    header = ["size", "GFLOP an example: passes + norms", "TFLOP a step", "GB moved", "GB sent"]
    header += ["seconds a step", "hours in all", "images a second"]
    for cells in (header, ["---"] * len(header), *map(row, ("tiny", "small", "base", "large"))):
        print(f"| {' | '.join(cells)} |")
