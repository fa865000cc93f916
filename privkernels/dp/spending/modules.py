"""What was spent, on the modules themselves. Copies, pickles and wrappers keep it, and whenever the
weights are handed out to be saved, the index learns of them."""

import contextlib
import copy
import functools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..accounting import Accountant
from ..errors import PrivacyError
from . import files, index, marks

# A loop may call state_dict() in every step. After so many calls, two layers stand for the model.
FULL_SAVES = 100
_SAVES: "weakref.WeakKeyDictionary[Accountant, int]" = weakref.WeakKeyDictionary()
HOLDERS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # the modules that were given a record


class _Beginning(NamedTuple):
    """By which a module is known to be as it was before the run."""

    ledger: Accountant  # what the run's had by then
    checksums: dict[str, int | None]  # of its own parameters
    holders: int  # how many of its parts had parameters, adapters apart


@dataclass(eq=False)
class _Record:
    """One module's, which is its hook before `state_dict()`. The ledger is the run's own, so it
    has the later steps too."""

    ledger: Accountant
    earlier: tuple[Accountant, ...]  # what it had behind it before that run
    parameters: Mapping[str, Tensor | None]  # the module's own table
    start: dict[str, marks.Sample]
    trained: bool  # it holds trained parameters, at any depth
    beginning: _Beginning | None
    is_copy: bool = False
    reloaded: bool = False  # by load_state_dict
    just_noted: bool = False  # with a module around it

    def samples(self) -> Iterator[tuple[marks.Sample, marks.Sample]]:
        """Each parameter's, now and at the start."""
        for name, now in _samples(self.parameters).items():
            if name in self.start:
                yield now, self.start[name]

    def ledgers(self) -> tuple[Accountant, ...]:
        """A frozen layer moves when an adapter is merged into it, and a copy when it is kept as an
        average of the trained weights."""
        moves = (now.moved_from(start)[0].any() for now, start in self.samples())
        counts = (self.trained and not self.is_copy) or any(moves)
        return (*self.earlier, self.ledger) if counts else self.earlier

    def digests(self) -> set[bytes]:
        return {digest for now, start in self.samples() for digest in marks.to_keep(now, start)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Record":
        so_far = [copy.deepcopy(self.ledger, memo)] if self.trained and not self.is_copy else []
        return replace(
            self,
            earlier=(*self.earlier, *so_far),
            parameters=copy.deepcopy(self.parameters, memo),
            start=dict(self.start),
            is_copy=True,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """As a hook that holds the ledgers and does nothing, so that a pickled model loads without
        privkernels."""
        _add_to_index(self.digests(), self.ledger, frequent=False)
        states = json.dumps([ledger.state_dict() for ledger in self.ledgers()])
        return functools.partial, ("".format, states)

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        """torch calls the outermost module's first, and then each part's."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return  # the tensors are stand-ins
        if not (prefix and self.just_noted):
            note(module)
            for inner in filter(None, map(_record, module.modules())):
                inner.just_noted = True
        self.just_noted = False


class _LoadHook:
    """Looks up the weights that are loaded into a module while its run is under way."""

    def __init__(self, record: _Record, *, looks_up: bool, aside: bool = False) -> None:
        self._record, self.looks_up, self.aside = record, looks_up, aside

    def __call__(self, state: Mapping[str, object], prefix: str, *_: object) -> None:
        record = self._record
        loaded = _samples({name: state.get(prefix + name) for name in record.start})
        record.reloaded |= bool(loaded)
        if not record.trained:  # it is not this run that has moved them
            record.start |= loaded
        if self.looks_up:
            charge_saved(record.ledger, loaded.values(), aside=self.aside)
            if not self.aside:
                record.ledger.charge_aside()

    def charge(self, state: Mapping[str, Any]) -> None:
        ledger = self._record.ledger
        if self.aside:
            ledger.put_aside(state)
        else:
            if ledger.has_fixed_total:
                _refuse_more(ledger, state)
            ledger.load_state_dict(state)
            ledger.charge_aside()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LoadHook":
        return _LoadHook(copy.deepcopy(self._record, memo), looks_up=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, ("".format,)


def _refuse_more(ledger: Accountant, state: Mapping[str, Any]) -> None:
    (together := copy.deepcopy(ledger)).load_state_dict(state)
    together.charge_aside()
    if len(together) > len(ledger):
        raise PrivacyError(
            "the loss uses another privately trained model, such as a teacher, whose steps would "
            "take the total past epsilon. Make it a frozen part of the trained model, so that the "
            "noise allows for them, or give noise_multiplier in place of epsilon. If it learnt "
            "from other people only, pass other_people=True"
        )


def _hooks(module: nn.Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Ours are under a name, so that a copy's or a pickle's are found again."""
    return module._state_dict_pre_hooks, module._load_state_dict_pre_hooks


def _record(module: nn.Module) -> _Record | None:
    found = _hooks(module)[0].get(files.SPENT)
    return found if isinstance(found, _Record) else None


def has_record(module: nn.Module) -> bool:
    return files.SPENT in _hooks(module)[0]


def looks_up(module: nn.Module) -> bool:
    """Whether its run looks up the weights that it meets on the way. Our trainers do so before."""
    hook = _hooks(module)[1].get(files.SPENT)
    return isinstance(hook, _LoadHook) and hook.looks_up


def puts_aside(module: nn.Module) -> bool:
    """Whether the run of a module that `looks_up` takes them for other people's."""
    return bool(_hooks(module)[1][files.SPENT].aside)


def charge(module: nn.Module, state: Mapping[str, Any]) -> None:
    """To the run of a module that `looks_up`."""
    _hooks(module)[1][files.SPENT].charge(state)


def was_loaded(module: nn.Module) -> bool:
    """Whether its record came from a pickle or a checkpoint."""
    return isinstance(_hooks(module)[0].get(files.SPENT), functools.partial)


def ledgers_of(module: nn.Module) -> tuple[Accountant, ...]:
    """Those that this module has behind it, without its parts'."""
    found = _hooks(module)[0].get(files.SPENT)
    if isinstance(found, functools.partial):
        return tuple(map(Accountant.of, json.loads(found.args[0])))
    if found and found.trained and not found.is_copy and _is_reset(module, found):
        # A state that was loaded during the run may be about the weights that it began with.
        return *found.earlier, found.beginning.ledger, *map(Accountant.of, found.ledger.loaded)
    return found.ledgers() if found else ()


def states_of(parts: Iterable[nn.Module]) -> Iterator[dict[str, Any]]:
    """Of the ledgers behind these parts, each once, but for those with nothing in them."""
    for own in dict.fromkeys(each for part in parts for each in ledgers_of(part)):
        if own.has_spent() or own.aside:
            yield own.state_dict()


def _is_reset(module: nn.Module, record: _Record) -> bool:
    """Whether it was given back all the weights that the run began with. Adapters may have been
    removed, but any other part that is gone may live on in another form, as when quantised."""
    adapters, holders = _adapters(module), 0
    for part in module.modules():
        if (own := _record(part)) is None or own.ledger is not record.ledger:
            continue
        began = own.beginning and own.beginning.checksums
        if began is None or None in began.values() or began != _checksums(part):
            return False
        moved = any(now.moved_from(start)[0].any() for now, start in own.samples())
        if moved or (began and own.trained and not own.reloaded):
            return False
        holders += bool(began) and part not in adapters
    return record.beginning is not None and holders == record.beginning.holders


def _checksums(module: nn.Module) -> dict[str, int | None]:
    return {name: marks.checksum(p) for name, p in module._parameters.items() if p is not None}


def _adapters(module: nn.Module) -> set[nn.Module]:
    """The parts that PEFT has put around base layers."""
    layers = ((part, part._modules.get("base_layer")) for part in module.modules())
    return {
        inner
        for layer, base in layers
        if base is not None
        for inner in {*layer.modules()} - {*base.modules()}
    }


def attach(
    ledger: Accountant,
    module: nn.Module,
    *,
    other_people: bool = False,
    looks_up: bool = True,
    resumed: bool = False,
) -> None:
    """From now on the module's weights carry `ledger`, with whatever is charged to it later.

    Call `look_up` first. If it `looks_up`, so are weights that are loaded later. `resumed` says
    that the weights may have taken steps which the ledger has yet to be charged with.
    """
    note(module)  # the steps of an earlier run, while it is still known where they started
    ledger.carriers[module] = _note_ends
    before, adapters = copy.deepcopy(ledger), _adapters(module)
    holders = {part for part in module.modules() if [*part.parameters(recurse=False)]} - adapters
    for part in module.modules():
        trained = any(p.requires_grad for p in part.parameters())
        record, start = _record(part), _samples(part._parameters)
        if record and record.ledger is ledger and not record.is_copy:
            record.trained |= trained
            record.start = start | record.start
        else:
            # The ledger of a trained module has taken over what that had behind it.
            earlier = () if trained else ledgers_of(part)
            count = len(holders.intersection(part.modules()))
            beginning = None if resumed else _Beginning(before, _checksums(part), count)
            record = _Record(ledger, earlier, part._parameters, start, trained, beginning)
        HOLDERS.add(part)
        saving, loading = _hooks(part)
        saving[files.SPENT] = record
        loading[files.SPENT] = _LoadHook(record, looks_up=looks_up, aside=other_people)


def attach_to_average(ledger: Accountant, average: nn.Module, model: nn.Module) -> None:
    """As if it were a copy made during the run, which is charged once it moves. It may hold the
    `model` too."""
    for part in {*average.modules()} - {*model.modules()}:
        if (own := _record(part)) is None or (own.is_copy and own.ledger is not ledger):
            start = _samples(part._parameters)
            record = _Record(
                ledger,
                ledgers_of(part),
                part._parameters,
                start,
                trained=True,
                beginning=None,
                is_copy=True,
            )
            _hooks(part)[0][files.SPENT] = record
            ledger.carriers[average] = _note_ends


def carry(module: nn.Module, states: list[Mapping[str, Any]]) -> None:
    """For a new module, whose weights came with these ledgers. It holds them as a pickle does."""
    for part in module.modules():
        known = [*(ledger.state_dict() for ledger in ledgers_of(part)), *states]
        _hooks(part)[0][files.SPENT] = functools.partial("".format, json.dumps(known))
        HOLDERS.add(part)


def _samples(tensors: Mapping[str, object]) -> dict[str, marks.Sample]:
    return {name: own for name, tensor in tensors.items() if (own := marks.sample(tensor))}


def note(module: nn.Module) -> None:
    """Records what the weights have spent, before they are saved. `state_dict()` calls it."""
    by_ledger: dict[Accountant, list[nn.Module]] = {}
    for part in module.modules():
        if record := _record(part):
            by_ledger.setdefault(record.ledger, []).append(part)
    for ledger, parts in by_ledger.items():
        if not ledger.has_spent():
            continue
        if ledger.journal:
            files.note_steps(ledger.journal, ledger)
        _SAVES[ledger] = _SAVES.get(ledger, 0) + 1
        frequent = _SAVES[ledger] > FULL_SAVES
        digests = _at_ends(parts, _digests) if frequent else set().union(*map(_digests, parts))
        _add_to_index(digests | _at_ends(parts, _digests_once_merged), ledger, frequent=frequent)


def _note_ends(module: nn.Module) -> None:
    """For weights that are saved with no `state_dict()`, as from `named_parameters()`. A program
    that does so has usually just asked for their ε."""
    if record := _record(module):
        parts = [p for p in module.modules() if (own := _record(p)) and own.ledger is record.ledger]
        _add_to_index(_at_ends(parts, _digests), record.ledger, frequent=True)


def _add_to_index(digests: set[bytes], ledger: Accountant, *, frequent: bool) -> None:
    if digests and ledger.has_spent():
        index.add(digests, index.Save(ledger.state_dict(), ledger.journal), frequent=frequent)


def _at_ends(parts: list[nn.Module], digests: Callable[[nn.Module], set[bytes]]) -> set[bytes]:
    """Those of the first and of the last part that has any."""
    first = next(filter(None, map(digests, parts)), set())
    return first and first | next(filter(None, map(digests, reversed(parts))))


def _digests(module: nn.Module) -> set[bytes]:
    record = _record(module)
    return record.digests() if record else set()


def _digests_once_merged(module: nn.Module) -> set[bytes]:
    """Of a PEFT layer's base weights. A loaded adapter leaves no other trace once merged."""
    base = module._modules.get("base_layer")
    if base is None or not hasattr(module, "merge") or getattr(module, "merged", True):
        return set()
    if not all(type(p) is nn.Parameter for p in module.parameters()):
        return set()  # quantised or sharded
    found: set[bytes] = set()
    # Rounding makes the sum depend on the dtypes that it is merged in, and on safe_merge.
    for dtype in {next(base.parameters()).dtype, torch.float32, torch.bfloat16, torch.float16}:
        ways = (torch.float32, False), (torch.float32, True), (dtype, False)
        for adapter_dtype, safe in ways[-1:] if dtype == torch.float32 else ways:
            twin: Any = copy.deepcopy(module)
            twin.base_layer.to(dtype)
            twin.to(adapter_dtype).base_layer.to(dtype)
            # What cannot be merged here, nobody else can merge either.
            with contextlib.suppress(NotImplementedError, ValueError, RuntimeError):
                twin.merge(safe_merge=safe)
                found |= _digests(twin.base_layer)
    return found


def charge_saved(
    ledger: Accountant, samples: Iterable[marks.Sample | None], *, aside: bool = False
) -> None:
    """Charges what the index knows of these weights, or puts it `aside`."""
    take = ledger.put_aside if aside else ledger.load_state_dict
    for save in index.find({digest for own in samples if own for digest in marks.to_find(own)}):
        known = len(ledger)
        take(save.ledger)
        # Steps that were known already came with a journal that is nearer.
        if save.journal and (aside or len(ledger) > known):
            for state in files.with_later(save.ledger, [save.journal]):
                take(state)
