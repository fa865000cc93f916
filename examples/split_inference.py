"""Runs a split model as two processes on this host, and compares it with the joined model.

    privkernels train infoscissors --out RUN
    python examples/split_inference.py RUN

The server loads only its own file. Tensors cross a pipe as safetensors bytes.
"""

import multiprocessing
import sys
import tempfile
from multiprocessing.connection import Connection

import safetensors.torch
import torch
from torch import Tensor

import privkernels as pk
from privkernels.training.finished import FinishedRun


def send(pipe: Connection, tensor: Tensor) -> None:
    pipe.send_bytes(safetensors.torch.save({"value": tensor.contiguous()}))


@torch.no_grad()
def serve(path: str, pipe: Connection) -> None:
    encoder = torch.export.load(path).module()
    while message := pipe.recv_bytes():
        send(pipe, encoder(safetensors.torch.load(message)["value"]))


@torch.no_grad()
def main(run: str) -> None:
    finished = FinishedRun(run, device="cpu")
    task = finished.task(finished.splits()["test"])
    with tempfile.TemporaryDirectory() as folder:
        parts = pk.export_split(run, folder)
        context = multiprocessing.get_context("spawn")  # a fork would inherit the device's weights
        pipe, far_end = context.Pipe()
        server = context.Process(target=serve, args=(parts["encoder"], far_end), daemon=True)
        server.start()
        far_end.close()
        head, classifier = (
            torch.export.load(parts[name]).module() for name in ("head", "classifier")
        )
        answers = []
        for batch in task.x.split(100):
            send(pipe, head(task.classifier.inputs(batch)))
            answers.append(classifier(safetensors.torch.load(pipe.recv_bytes())["value"]))
        pipe.send_bytes(b"")
        server.join()
    same = torch.cat(answers).argmax(1) == task.outputs(100).argmax(1)
    print(f"Two processes and the joined model agree on {same.float().mean():.1%} of {len(same)}.")


if __name__ == "__main__":
    main(sys.argv[1])
