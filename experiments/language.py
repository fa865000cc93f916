"""Private fine-tuning of distilgpt2 on made-up support chats, and its extraction audit."""

import argparse
from pathlib import Path

from chats import chats, write
from shared import kept, print_table, trained

import privkernels as pk

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--float32", action="store_true", help="for a CPU without bfloat16")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    config = pk.DPSGDConfig(
        data=write(args.out / "chats.jsonl", chats(2400, 1200, args.seed)),
        model="hf:distilbert/distilgpt2",
        unit="customer",
        epsilon=8,
        epochs=3,
        bfloat16=not args.float32,
        seed=args.seed,
        out=str(args.out / "run"),
    )
    metrics = trained(config)
    names = ["untrained_test_loss", "test_loss", "epsilon", "steps", "seconds"]
    print_table(names, [[f"{metrics[name]:.4g}" for name in names]])
    audit = kept(
        args.out / "run/private/experiment-extraction.json",
        lambda: pk.audit_extraction(metrics["run"], share=0.25, references=127, seed=args.seed),
    )
    print(audit["verdict"], {name: audit[name] for name in audit if name.endswith("loss")}, "\n")
    levels = audit["by_repeats"]
    print_table([*levels[0]], [[f"{value:.3g}" for value in row.values()] for row in levels])
