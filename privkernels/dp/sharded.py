"""Per-example clipping of a model under FSDP2.

FSDP gathers a layer's weights while it runs, so each rank finds its own examples' whole norms. The
recorded layers have no ordinary gradient for FSDP to reduce; their clipped sums are scattered here.
Every forward pass communicates, so the ranks must probe together, and none may skip an empty share.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Shard

from ..ops import _checks as check
from ..ops.layers.weights import Weights
from ..ops.noise import NoiseStream, noise_and_scale_parts_
from .clipping import add_term
from .errors import PrivacyError
from .loop.trace import Trace
from .mechanism import Mechanism
from .per_example.ledger import Entry, Ledger
from .per_example.passes import Pass
from .per_example.plan import Plan
from .per_example.planner import Planner
from .per_example.ragged import unboxed
from .per_example.sandbox import Sandbox
from .per_example.trees import map_leaves, reachable_tensors, tensors, with_tensors
from .private_model import PrivateModel
from .stand_in import StandIn

T = TypeVar("T")


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().cpu().clone().requires_grad_(leaf.requires_grad)


class ShardedModel(PrivateModel):
    ENTRY = "_call_impl"  # outside FSDP's hooks, so that each probe is a whole pass for FSDP
    may_run_alone = False

    def __init__(self, module: nn.Module, mechanism: Mechanism, **options: Any) -> None:
        ranks = mechanism.sampler.ranks
        if not isinstance(module, FSDPModule):
            raise PrivacyError("call fully_shard on the whole model too, after its layers")
        self._ranks, self._void = ranks, False
        self._led: list[Pass] | None = None  # the calls of a check that this rank leads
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
        super().__init__(module, mechanism, **options)
        mechanism.sums = self  # type: ignore[assignment]
        self._watch([(name, self._whole[name]) for name in self._trained])

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def survey(self) -> list[Tensor]:
        if self._trained != [name for name, p in self._shards.items() if p.requires_grad]:
            raise PrivacyError("freeze a sharded model's parameters before make_private, not after")
        self.modules = list(self.module.modules())
        self.modes = tuple(module.training for module in self.modules)
        self.state = {id(buffer): buffer for buffer in self.module.buffers()}
        return list(self._shards.values())

    def stored_weights(self) -> dict[str, Tensor]:
        return {name: p.to_local() for name, p in self._shards.items()}

    def _ledger(self, rows: int) -> Ledger:
        ledger = super()._ledger(rows)
        ledger.void, ledger.prompt = self._void, self.ordinary_gradients
        return ledger

    def _plan(self, planner: Planner, call: Any, *, anew: bool = False) -> tuple[Plan, int]:
        inputs = tensors(call)
        if anew:
            self._run_slowly("its calls change from batch to batch")
        while True:
            known = planner.known(call)
            # Real rows make the better probe.
            needs = self._ranks.table(0 if known else 1 if self._void else 2)[:, 0]
            if known and not needs.any():
                return known
            shown = self._ranks.broadcast([t.detach().cpu() for t in inputs], int(needs.argmax()))
            pairs = zip(shown, inputs, strict=True)
            copies = [new.to(own.device).requires_grad_(own.requires_grad) for new, own in pairs]
            planner.probe(with_tensors(call, copies))

    def _run_slowly(self, reason: str) -> None:
        raise PrivacyError(f"a sharded model cannot run one example at a time, but {reason}")

    def _forward(self, stand_in: StandIn, call: Any) -> tuple[Pass, Any]:
        if self._led is None or self._void:
            return super()._forward(stand_in, call)
        shown = map_leaves(_on_host, call)
        self._ranks.broadcast(
            ("forward", shown, torch.is_autocast_enabled(self._device.type)), self._ranks.rank
        )
        forward, result = super()._forward(stand_in, call)
        self._led.append(forward)
        return forward, result

    def _forward_empty(self, stand_in: StandIn, call: Any) -> tuple[Pass, Any]:
        """Runs an example of zeros, which counts for nothing."""
        filled = [t.new_zeros([size or 1 for size in t.shape]) for t in tensors(call)]
        call, self._void = with_tensors(call, filled), True
        try:
            forward, result = self._forward(stand_in, unboxed(call))
        finally:
            self._void = False
        assert forward.recorder is not None
        outputs = [
            output.narrow(slot.layout.axis, 0, 0) if slot and slot.layout else output
            for output, slot in zip(tensors(result), forward.recorder.plan.outputs, strict=True)
        ]
        return forward, with_tensors(result, outputs)

    @property
    def _device(self) -> torch.device:
        return next(iter(self._shards.values())).device

    def jointly(self, wish: int, action: Callable[[], T]) -> T | None:
        """One rank leads the check. The others repeat its passes, since those communicate."""
        wishes = self._ranks.table(wish)[:, 0]
        if not wishes.any():
            return None
        leader = int(wishes.argmax())
        if leader != self._ranks.rank:
            outcome = self._follow_check(leader)
        else:
            self._led = []
            try:
                outcome = action()
            except PrivacyError as refusal:
                outcome = refusal
            finally:
                self._led = None
            self._ranks.broadcast(("done", outcome), leader)
        if isinstance(outcome, PrivacyError):
            raise outcome
        return outcome

    def before_replayed_backward(self, trace: Trace) -> None:
        assert self._led is not None
        used = {(self._led.index(call), place) for call, place in trace.outputs_in_use()}
        self._ranks.broadcast(("backward", used), self._ranks.rank)
        self._led = []

    def _follow_check(self, leader: int) -> Any:
        stand_in, calls = self._stand_ins[self.module], []
        order: Any
        with Sandbox(self.module).run(), self.inside(), torch.enable_grad():
            while (order := self._ranks.broadcast(("",), leader))[0] != "done":
                if order[0] == "forward":
                    call = map_leaves(self._on_device, order[1])
                    with torch.autocast(self._device.type, enabled=order[2]):
                        calls.append(self._forward(stand_in, call))
                    continue
                roots = [reachable_tensors(calls[i][1])[place] for i, place in sorted(order[1])]
                roots = [root for root in roots if root.requires_grad]
                self.loop.discard(
                    [call for call, _ in calls], roots, [*map(torch.zeros_like, roots)]
                )
                calls = []
        return order[1]

    def _on_device(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.detach().to(self._device).requires_grad_(leaf.requires_grad)

    @torch.no_grad()
    def add(self, sums: dict[Tensor, Tensor], entries: list[Entry], weights: list[Weights]) -> None:
        """Adds to this rank's rows of the sums. One whole sum exists at a time."""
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
        self,
        shards: list[Any],
        sums: dict[Tensor, Tensor],
        std: float,
        scale: float,
        stream: NoiseStream,
    ) -> list[Tensor]:
        """Each shard takes its own stretch of the noise that one process would have drawn."""
        self.reshard()  # or weights that an evaluation gathered would outlive the step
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
