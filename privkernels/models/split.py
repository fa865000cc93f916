"""Cuts a model into a head and a classifier for the device, and an encoder for the server."""

import copy
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..runtime import storage
from .blocks import as_map, evaluating, find_blocks, layer, tap
from .cutting import Call, cut
from .link import GRID, Adapter, Link


def _several_blocks(model: nn.Module, run: Callable[[], Any]) -> list[str]:
    if len(blocks := find_blocks(model, run)) < 2:
        raise ValueError("the model has one block, which is too few to split: name the layers")
    return blocks


def _default_cuts(model: nn.Module, run: Callable[[], Any]) -> tuple[str, str]:
    """The device keeps the first block, and of a deep model the last one too."""
    blocks = _several_blocks(model, run)
    return blocks[0], blocks[-2] if len(blocks) > 3 else blocks[-1]


def _cuts_for_link(model: nn.Module, run: Callable[[], Any]) -> tuple[str, str]:
    """The server enters the model where its maps are about to shrink to a message's size, or in
    the middle of one whose maps never shrink. The device keeps only the last layer."""
    blocks = _several_blocks(model, run)
    with evaluating(model), torch.no_grad():
        sides = [as_map(output).shape[2] for output in tap(model, blocks, run, stop=True)[0]]
    larger = sum(side > GRID for side in sides) if len(set(sides)) > 1 else len(blocks) // 2
    return blocks[max(1, min(larger, len(blocks) - 1)) - 1], blocks[-1]


class SplitModel(nn.Module):
    """A model as a device's `head`, a server's `encoder` and the device's `classifier`.

    The parts share their weights with the model. A link adds weights, so then optimise
    `split.parameters()`.

    Args:
        model: The network, which torch.fx must be able to follow to both cuts.
        example: A batch of inputs, of which only the shape is kept.
        head_end: The head's last layer. By default the end of the first block.
        encoder_end: The encoder's last layer.
        call: How to run the model on a batch.
        link_bits: Puts a noisy link in the head's place. One message then tells the server at most
            this many bits about its image, if the server cannot predict the noise.

    Raises:
        ValueError: A layer is unknown, or a skip connection or a shared weight crosses a cut.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        head_end: str | None = None,
        encoder_end: str | None = None,
        *,
        call: Call = lambda model, x: model(x),
        link_bits: float = 0,
    ) -> None:
        super().__init__()
        self._example = example.new_zeros(2, *example.shape[1:])
        if head_end is None or encoder_end is None:
            run = functools.partial(call, model, self._example)
            usual = _cuts_for_link(model, run) if link_bits else _default_cuts(model, run)
            head_end, encoder_end = head_end or usual[0], encoder_end or usual[1]
        self.head_end, self.encoder_end = head_end, encoder_end
        if layer(model, head_end) is layer(model, encoder_end):
            raise ValueError(
                f"the head and the encoder both end with {head_end}: name a later layer as "
                "encoder_end"
            )
        self.head, self.encoder, self.classifier = cut(
            model, call, (head_end, encoder_end), self._example
        )
        on_device = {*self.head.parameters(), *self.classifier.parameters()}
        for name, parameter in self.encoder.named_parameters():
            if parameter in on_device:
                raise ValueError(
                    f"the server would hold {name}, which the device uses too: cut the model so "
                    "that layers which share a weight are on one side"
                )
        self.link_bits, replaced = link_bits, self._crossing()[1]
        if link_bits:
            if example.ndim != 4:
                raise ValueError(f"a link takes images, not examples of shape {example.shape[1:]}")
            self._replaced = (self.head,)  # in a tuple, so that its weights are not this module's
            self.head = link = Link(example.shape[1:], link_bits).to(replaced)
            adapter = Adapter(link.signal.grid, replaced).to(replaced)
            self.encoder = nn.Sequential(adapter, self.encoder)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.encoder(self.head(x).clone()).clone())

    @torch.no_grad()
    def _crossing(self) -> list[Tensor]:
        """The input of each part, for a batch of two."""
        values = [self._example.to(next(self.parameters()).device)]
        with evaluating(self):
            for part, name in ((self.head, self.head_end), (self.encoder, self.encoder_end)):
                values.append(part(values[-1].clone()))
                if not isinstance(values[-1], Tensor) or len(values[-1]) != 2:
                    raise ValueError(f"layer {name} must return one tensor, with the batch first")
        return values

    def costs(self) -> dict[str, float]:
        """Each side's parameters and floating-point operations, and the bytes that cross, for
        one example. Only products are counted, and on a CPU not those of fused attention."""
        values, sizes, operations = self._crossing(), [], []
        for part, value in zip((self.head, self.encoder, self.classifier), values, strict=True):
            with evaluating(self), torch.no_grad(), FlopCounterMode(display=False) as counter:
                part(value)
            sizes.append(sum(p.numel() for p in part.parameters()))
            operations.append(counter.get_total_flops() // 2)
        return {
            "device_parameters": sizes[0] + sizes[2],
            "server_parameters": sizes[1],
            "device_flops": operations[0] + operations[2],
            "server_flops": operations[1],
            "bytes_to_server": values[1].nbytes // 2,
            "bytes_to_device": values[2].nbytes // 2,
            **({"link_bits": self.link_bits} if self.link_bits else {}),
        }

    def on_device(self) -> nn.Module:
        """The head and the classifier, as one module."""
        return nn.ModuleDict({"head": self.head, "classifier": self.classifier})

    def another_device(self) -> "SplitModel":
        """A copy of the head and the classifier around the same encoder."""
        return copy.deepcopy(self, {id(self.encoder): self.encoder})

    def export(self, folder: str | Path) -> dict[str, str]:
        """Writes device/head.pt2, device/classifier.pt2 and server/encoder.pt2, and returns their
        paths. With a link, device/signal.pt2 is the head without its noise, which must never be
        sent as it is: pass it through `ops.add_noise_(signal, 1.0)`, whose generator is secure. The
        head's own noise is torch's. Raises ValueError rather than overwrite a file."""
        x, r, z = self._crossing()
        parts = {"head": (self.head, x), "encoder": (self.encoder, r)}
        parts |= {"classifier": (self.classifier, z)}
        parts |= {"signal": (self.head.signal, x)} if isinstance(self.head, Link) else {}
        paths = {
            name: Path(folder, "server" if name == "encoder" else "device", f"{name}.pt2")
            for name in parts
        }
        if taken := [path for path in paths.values() if path.exists()]:
            raise ValueError(f"{taken[0]} exists, and is never overwritten: choose another folder")
        any_batch: Any = ({0: torch.export.Dim.DYNAMIC},)
        with evaluating(self):
            # The examples are saved too, and the server's would be the head's answer to zeros.
            programs = [
                torch.export.export(part, (torch.zeros_like(given),), dynamic_shapes=any_batch)
                for part, given in parts.values()
            ]
        for program, path in zip(programs, paths.values(), strict=True):
            graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
            for node in (node for graph in graphs for node in graph.nodes):
                node.meta.pop("stack_trace", None)  # which names the files of this machine
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.export.save(program, content := io.BytesIO())  # torch aborts on a full disk
            storage.write_atomically(path, content.getvalue())
        return {name: str(path) for name, path in paths.items()}
