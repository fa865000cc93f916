"""Fine-tunes distilgpt2, tied weights and all, with differential privacy.

    python examples/finetune_distilgpt2.py TEXTS

TEXTS has one private record per line; anything after a tab is dropped. Needs privkernels[hf].
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import privkernels as pk


def loss(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    # Each text is divided by its own length. The model's built-in loss divides by the batch's
    # token count, which couples the examples, and the engine refuses it.
    logits = model(input_ids=ids[:, :-1]).logits
    losses = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
    return ((losses.view_as(mask[:, 1:]) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--records", type=int, default=2048, help="how many lines to train on")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = [line.split("\t")[0].strip() for line in args.texts.read_text("utf-8").splitlines()]
    texts = [tokenizer.bos_token + line for line in lines if line][: args.records + 64]
    tokens = tokenizer(
        texts, max_length=17, padding="max_length", truncation=True, return_tensors="pt"
    )
    records = TensorDataset(tokens["input_ids"][64:], tokens["attention_mask"][64:])
    held_out = tokens["input_ids"][:64], tokens["attention_mask"][:64]

    model = AutoModelForCausalLM.from_pretrained(args.model)
    with torch.no_grad():
        print(f"held-out loss before: {loss(model.eval(), *held_out):.3f}")
    engine = pk.PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model.train(),
        optimizer=torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True),
        data_loader=DataLoader(records, batch_size=128),
        target_epsilon=args.epsilon,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=0.1,
    )
    with pk.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=48, optimizer=optimizer
    ) as pieces:
        for ids, mask in pieces:
            optimizer.zero_grad()
            loss(model, ids, mask).backward()
            optimizer.step()
    with torch.no_grad():
        after = loss(model.eval(), *held_out)
    print(f"held-out loss after: {after:.3f} at ε = {engine.get_epsilon(1e-5):.2f}")


if __name__ == "__main__":
    main()
