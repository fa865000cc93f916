"""LoRA fine-tuning of a small language model with streaming PD-SGD, and its peak memory.

    python examples/pdsgd_lora.py sst2-train.tsv sst2-dev.tsv

The files have the columns sentence and label. It needs privkernels[hf].
"""

import argparse
import csv
from pathlib import Path

import peft
import torch
import transformers
from torch import Tensor

import privkernels as pk
from privkernels.bench.measure import peak_bytes

BATCH = 32


def read(path: str) -> list[dict[str, str]]:
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def main(train_path: str, test_path: str, model_name: str, attempts: int) -> None:
    torch.manual_seed(0)
    train, test = read(train_path), read(test_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, use_safetensors=True
    )
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=32))

    def run(rows: list[dict[str, str]]) -> transformers.utils.ModelOutput:
        texts, labels = [row["sentence"] for row in rows], [int(row["label"]) for row in rows]
        tokens = tokenizer(
            texts, padding="max_length", truncation=True, max_length=32, return_tensors="pt"
        )
        return model(**tokens, labels=torch.tensor(labels))

    def loss(rows: Tensor) -> Tensor:
        return run([train[row] for row in rows]).loss

    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    optimizer = pk.PDSGD(
        adam, model, records=len(train), batch_size=BATCH, attempts=attempts, sigma=1e-3,
        gamma=1e4, target_rejection=0.2, threshold=2, candidates=3,
    )  # fmt: skip

    def plain_passes() -> None:
        for _ in range(3):
            loss(torch.arange(BATCH)).backward()
            model.zero_grad()

    model.train()
    plain_passes()
    plain = peak_bytes(plain_passes, torch.device("cpu")) or 0
    peak = peak_bytes(lambda: [optimizer.step(loss) for _ in range(3)], torch.device("cpu")) or 0
    while optimizer.attempted < attempts:
        optimizer.step(loss)
    model.eval()
    with torch.no_grad():
        guesses = torch.cat(
            [run(test[i : i + 128]).logits for i in range(0, len(test), 128)]
        ).argmax(1)
    accuracy = (guesses == torch.tensor([int(row["label"]) for row in test])).float().mean()
    print(f"accuracy {accuracy:.1%}, rejection rate {optimizer.rejection_rate:.0%}")
    print(
        f"peak memory beyond the model: {peak / 1e6:.0f} MB; of plain passes, {plain / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--attempts", type=int, default=120)
    args = parser.parse_args()
    main(*args.files, args.model, args.attempts)
