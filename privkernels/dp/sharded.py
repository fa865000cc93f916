"""Per-example clipping of a model under FSDP2.

FSDP gathers a layer's weights while it runs, so each rank finds its own examples' whole norms. The
recorded layers have no ordinary gradient for FSDP to reduce; their clipped sums are scattered here.
Every forward pass communicates, so the ranks must probe together, and none may skip an empty share.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Shard

from .._ranks import Ranks
from ..ops import _checks as check
from ..ops.noise import NoiseStream, noise_and_scale_parts_
from .clipping import FlatClipping, add_term, example_weights
from .errors import PrivacyError
from .per_example.ledger import Ledger
from .per_example.loss import Tracked
from .per_example.passes import Gradients
from .per_example.plan import Plan
from .per_example.private_model import PrivateModel
from .per_example.probe import Probe
from .per_example.trees import tensors, with_tensors


class ShardedModel(PrivateModel):
    ENTRY = "_call_impl"  # outside FSDP's hooks, so that each probe is a whole pass for FSDP

    def __init__(
        self, module: nn.Module, sink: Callable[[Gradients], None], ranks: Ranks, **options: Any
    ) -> None:
        if not isinstance(module, FSDPModule):
            raise PrivacyError("call fully_shard on the whole model too, after its layers")
        self._ranks, self._void = ranks, False
        self._units = [part for part in module.modules() if isinstance(part, FSDPModule)]
        self.reshard()
        self._shards: dict[str, Any] = dict(module.named_parameters())
        for name, p in self._shards.items():
            if getattr(p, "placements", None) != (Shard(0),) or p.device_mesh.size() != ranks.size:
                raise PrivacyError(f"parameter {name} must be sharded by rows over all the ranks")
        self._whole: dict[str, Tensor] = {}
        for unit in self._units:  # FSDP keeps one gathered Parameter, and frees only its memory
            unit.unshard()
            self._whole |= {
                k: p for k, p in module.named_parameters() if not isinstance(p, DTensor)
            }
            unit.reshard()
        self._trained = [name for name, p in self._shards.items() if p.requires_grad]
        super().__init__(module, sink, **options)
        self._watch([(name, self._whole[name]) for name in self._trained])

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def survey(self) -> list[Tensor]:
        if self._trained != [name for name, p in self._shards.items() if p.requires_grad]:
            raise PrivacyError("freeze a sharded model's parameters before make_private, not after")
        self._modes = tuple(module.training for module in self.module.modules())
        return list(self._shards.values())

    def stored_weights(self) -> dict[str, Tensor]:
        return {name: p.to_local() for name, p in self._shards.items()}

    def _ledger(self, rows: int) -> Ledger:
        ledger = super()._ledger(rows)
        ledger.void, ledger.prompt = self._void, self.ordinary_gradients
        return ledger

    def _plan(self, call: Any, inputs: list[Tensor]) -> tuple[Plan, int]:
        while True:
            known = self._known_plan(call, inputs)
            # Real rows make the better probe.
            needs = self._ranks.table(0 if known else 1 if self._void else 2)[:, 0]
            if known and not needs.any():
                return known
            shown = self._ranks.broadcast([t.detach().cpu() for t in inputs], int(needs.argmax()))
            pairs = zip(shown, inputs, strict=True)
            copies = [new.to(own.device).requires_grad_(own.requires_grad) for new, own in pairs]
            plans = self._plans_for(call, inputs)
            plans.append(Probe(self, self.parameters, with_tensors(call, copies)).plan(plans))

    def _run_slowly(self, reason: str) -> None:
        raise PrivacyError(f"a sharded model cannot run one example at a time, but {reason}")

    def _forward_empty(self, call: Any) -> Any:
        """Runs an example of zeros, which counts for nothing."""
        filled = [t.new_zeros([size or self.views for size in t.shape]) for t in tensors(call)]
        call, self._void = with_tensors(call, filled), True
        try:
            result = self._forward(call)
        finally:
            self._void = False
        plan, _ = self._known_plan(call, filled) or (None, 0)
        assert plan is not None
        outputs = [
            output.narrow(slot.layout.axis, 0, 0) if slot and slot.layout else output
            for output, slot in zip(tensors(result), plan.outputs, strict=True)
        ]
        for output in outputs:
            if isinstance(output, Tracked):
                output._trail = output._trail._replace(used=frozenset())
        return with_tensors(result, outputs)

    @torch.no_grad()
    def add_clipped(
        self, sums: dict[Tensor, Tensor], gradients: Gradients, rule: FlatClipping, bound: float
    ) -> None:
        """Adds to this rank's rows of the sums. One whole sum exists at a time."""
        entries = gradients.entries
        weights = example_weights(gradients, rule, bound) if entries else []
        for name in reversed(self._trained):
            shard, gathered = self._shards[name], self._whole[name]
            own: dict[Tensor, Tensor] = {}
            while entries and entries[-1].parameter is gathered:
                add_term(own, entry := entries.pop(), entry.term.weighted_sum(weights[0]))
            dtype = check.compute_dtype(shard)
            total = own[gathered] if own else gathered.new_zeros(gathered.shape)
            partial = DTensor.from_local(
                total.to(dtype).contiguous(), shard.device_mesh, [Partial()]
            )
            part = partial.redistribute(placements=shard.placements).to_local()
            part = getattr(part, "wait", lambda: part)()  # noqa: B023
            sums[shard] = sums[shard].add_(part) if shard in sums else part.clone()

    def noised(
        self, sums: dict[Tensor, Tensor], std: float, scale: float, stream: NoiseStream
    ) -> list[Tensor]:
        """Each shard takes its own stretch of the noise that one process would have drawn."""
        self.reshard()  # or weights that an evaluation gathered would outlive the step
        shards = [self._shards[name] for name in self._trained]
        parts = [
            sums[p] if p in sums else torch.zeros_like(p.to_local(), dtype=check.compute_dtype(p))
            for p in shards
        ]
        firsts = itertools.accumulate((p.numel() for p in shards), initial=0)
        starts = [
            first + p.device_mesh.get_local_rank() * -(-len(p) // self._ranks.size) * p.stride(0)
            for p, first in zip(shards, firsts, strict=False)
        ]
        noise_and_scale_parts_(parts, starts, std, scale, stream)
        return [
            DTensor.from_local(
                part.to(p.dtype), p.device_mesh, p.placements, shape=p.shape, stride=p.stride()
            )
            for p, part in zip(shards, parts, strict=True)
        ]
