"""Protects all of an author's texts together, in a loop of one's own with padded batches.

    python examples/per_person.py TRAIN.tsv TEST.tsv

Each file has a header, and then a text and its label, 0 or 1, on every line. A third column may
name the author. Without one, authors of one to five lines are made up. Needs privkernels[hf].
"""

import argparse
import csv
import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import privkernels as pk


def read(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()

    rows, tokenizer = read(args.train), AutoTokenizer.from_pretrained(args.model)
    made_up = (author for author in itertools.count() for _ in range(1 + author % 5))
    authors = [row[2] if len(row) > 2 else next(made_up) for row in rows]

    def collate(rows: list[list[str]]) -> tuple[dict[str, Tensor], Tensor]:
        # Padding to the longest text is sound, because the model is given the mask.
        options = {"truncation": True, "max_length": 32, "pad_to_multiple_of": 8}
        tokens = tokenizer([row[0] for row in rows], padding=True, return_tensors="pt", **options)
        return tokens, torch.tensor([int(row[1]) for row in rows])

    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    model.get_input_embeddings().requires_grad_(False)
    engine = pk.PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model.train(),
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True),
        data_loader=DataLoader(rows, batch_size=128, collate_fn=collate),  # 128 authors
        target_epsilon=args.epsilon,
        target_delta=1e-5,
        epochs=args.epochs,
        max_grad_norm=0.1,
        units=authors,
        rows_per_unit=3,
    )
    with pk.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=96, optimizer=optimizer
    ) as pieces:
        for _ in range(args.epochs):
            for tokens, labels in pieces:
                optimizer.zero_grad()
                F.cross_entropy(model(**tokens).logits, labels).backward()
                optimizer.step()
    with torch.no_grad():
        batches = DataLoader(read(args.test), batch_size=128, collate_fn=collate)
        right = [model.eval()(**tokens).logits.argmax(1) == labels for tokens, labels in batches]
    print(f"test accuracy: {torch.cat(right).double().mean():.1%}")
    print(engine.statement())


if __name__ == "__main__":
    main()
