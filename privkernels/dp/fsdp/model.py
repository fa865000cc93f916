"""Per-example clipping of a model under FSDP2.

FSDP gathers a layer's weights while it runs, so each rank finds its own examples' whole norms. The
recorded layers have no ordinary gradient for FSDP to reduce; `ShardedSums` scatters their sums.
Every forward pass communicates, so the ranks must probe together, and none may skip an empty share.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from ..checks import backward
from ..checks.probe.planner import Planner
from ..checks.sandbox import Sandbox
from ..checks.tape.trace import Trace
from ..errors import PrivacyError
from ..gradients.collector import Collector
from ..gradients.passes import Pass
from ..gradients.plan import CallPlan
from ..gradients.ragged import unboxed
from ..mechanism.gaussian import Mechanism
from ..model.forward_wrapper import ForwardWrapper
from ..model.private_model import PrivateModel
from ..trees import map_leaves, reachable_tensors, tensors, with_tensors
from .sums import ShardedSums

T = TypeVar("T")


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().cpu().clone().requires_grad_(leaf.requires_grad)


def _ending(mechanism: Mechanism) -> bool:
    return any(piece and piece.last for piece in mechanism._step.rows)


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
                raise PrivacyError(
                    f"parameter {name} must be sharded by rows over all the ranks: call "
                    "fully_shard with its default mesh and placement"
                )
            if p.is_meta:
                raise PrivacyError(
                    f"parameter {name} is on the meta device: call to_empty after fully_shard, "
                    "and initialise or load the weights before make_private"
                )
        self._whole: dict[str, Tensor] = {}
        for unit in self._units:  # FSDP keeps one gathered Parameter, and frees only its memory
            unit.unshard()
            self._whole |= {
                k: p for k, p in module.named_parameters() if not isinstance(p, DTensor)
            }
            unit.reshard()
        if any(self._whole[name].device != p.device for name, p in self._shards.items()):
            raise PrivacyError(
                "FSDP2's CPU offload is not supported, since the sums and the noise stay with the "
                "shards: leave out offload_policy, and use more ranks or smaller micro-batches"
            )
        self._trained = [name for name, p in self._shards.items() if p.requires_grad]
        super().__init__(module, mechanism, **options)
        trained = {self._whole[name]: self._shards[name] for name in self._trained}
        mechanism.sums = ShardedSums(ranks, trained, lambda: _ending(mechanism), self.reshard)
        self._watch([(name, self._whole[name]) for name in self._trained])

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def survey(self, *, flags_only: bool = False) -> list[Tensor]:
        if self._trained != [name for name, p in self._shards.items() if p.requires_grad]:
            raise PrivacyError("freeze a sharded model's parameters before make_private, not after")
        self.modules = list(self.module.modules())
        self.modes = tuple(module.training for module in self.modules)
        self.state = {id(buffer): buffer for buffer in self.module.buffers()}
        self.user_hooks.defer(self._shards.values())
        return list(self._shards.values())

    def stored_weights(self) -> dict[str, Tensor]:
        return {name: p.to_local() for name, p in self._shards.items()}

    def _collector(self, rows: int) -> Collector:
        collector = super()._collector(rows)
        collector.void, collector.prompt = self._void, self.ordinary_gradients
        return collector

    def _plan(self, planner: Planner, call: Any, *, anew: bool = False) -> tuple[CallPlan, int]:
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
        raise PrivacyError(
            f"a sharded model cannot run one example at a time, but {reason}. Change that part of "
            "the model, or train it without sharding."
        )

    def _forward(self, wrapper: ForwardWrapper, call: Any) -> tuple[Pass, Any]:
        if self._led is None or self._void:
            return super()._forward(wrapper, call)
        shown = map_leaves(_on_host, call)
        self._ranks.broadcast(
            ("forward", shown, torch.is_autocast_enabled(self._device.type)), self._ranks.rank
        )
        forward, result = super()._forward(wrapper, call)
        self._led.append(forward)
        return forward, result

    def _forward_empty(self, wrapper: ForwardWrapper, call: Any) -> tuple[Pass, Any]:
        """Runs an example of zeros, which counts for nothing."""
        filled = [t.new_zeros([size or 1 for size in t.shape]) for t in tensors(call)]
        call, self._void = with_tensors(call, filled), True
        try:
            forward, result = self._forward(wrapper, unboxed(call))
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
        wrapper, calls = self._wrappers[self.module], []
        order: Any
        with Sandbox(self.module).run(), self.inside(), torch.enable_grad():
            while (order := self._ranks.broadcast(("",), leader))[0] != "done":
                if order[0] == "forward":
                    call = map_leaves(self._on_device, order[1])
                    with torch.autocast(self._device.type, enabled=order[2]):
                        calls.append(self._forward(wrapper, call))
                    continue
                roots = [reachable_tensors(calls[i][1])[place] for i, place in sorted(order[1])]
                roots = [root for root in roots if root.requires_grad]
                backward.discard(
                    self, [call for call, _ in calls], roots, [*map(torch.zeros_like, roots)]
                )
                calls = []
        return order[1]

    def _on_device(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.detach().to(self._device).requires_grad_(leaf.requires_grad)
