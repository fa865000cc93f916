"""The training arguments: which are known to keep the guarantee, and what of them is published."""

import dataclasses
from pathlib import Path
from typing import Any

from ...dp import PrivacyError
from . import known

TESTED = "transformers 5.27 and TRL 1.20"
LIBRARIES = ("transformers", "trl")
DRAWING = {"get_train_dataloader", "_get_train_sampler", "get_batch_samples"}
JOINS = "joins several records in one row, so that none can be clipped by itself"
REFUSED = {
    "packing": JOINS,
    "neftune_noise_alpha": "scales its noise by the batch's padded length",
    "label_smoothing_factor": "divides by the batch's number of tokens",
    "auto_find_batch_size": "chooses the sampling rate from the data's lengths",
    "fp16": "skips the steps that overflow, which shows the data; bf16 does not",
    "deepspeed": "reduces the gradients before they are clipped; FSDP2 does not",
    "use_liger_kernel": "computes gradients where they cannot be clipped",
    "sync_ref_model": "changes the reference, whose answers are computed once",
    "use_weighting": "needs figures that only TRL's fused head computes",
    "include_num_input_tokens_seen": "publishes a count without noise",
    "debug": "shows activations, and stops the run by them",
}
UNKNOWN = f"is not known to keep the guarantee, which was checked for {TESTED}. Leave it out"
OTHER_CHOICE = {
    "optim": "is not known to step once, after the clipping. Use adamw_torch",
    "loss_type": "is not known to give each record a loss of its own. Use the default loss",
}


def is_library_class(kind: type) -> bool:
    """Whether privkernels, transformers or TRL defines it, rather than the user."""
    return kind.__module__.split(".")[0] in ("privkernels", *LIBRARIES)


def refuse(setting: str, why: str) -> None:
    raise PrivacyError(f"a private run cannot have {setting}: it {why}")


def check_arguments(args: Any) -> None:
    for name, why in REFUSED.items():
        if (value := getattr(args, name, None)) and value != "no":
            refuse(name, f"{why}. Leave it out")
    for field in _fields_of_libraries(args):
        value = getattr(args, field.name, None)
        if field.name in known.CHOICES:
            for choice in value if isinstance(value, list | tuple) else [value]:
                if (choice := getattr(choice, "value", choice)) not in known.CHOICES[field.name]:
                    refuse(f"{field.name}={choice!r}", OTHER_CHOICE.get(field.name, UNKNOWN))
        elif field.name not in {*known.OPTIONS, *REFUSED} and value != _default(field):
            refuse(field.name, UNKNOWN)


def _fields_of_libraries(args: Any) -> list[dataclasses.Field[Any]]:
    """The fields that transformers or TRL define. They ignore any that a user's subclass adds."""
    kinds = (kind for kind in type(args).__mro__ if kind.__module__.split(".")[0] in LIBRARIES)
    return [
        field
        for kind in kinds
        if dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
        if field.init
    ]


def _default(field: dataclasses.Field[Any]) -> object:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def check_trainer(trainer: Any) -> None:
    """Checks the arguments, the subclass's overrides, and what accelerate's launcher has set."""
    check_arguments(trainer.args)
    for kind in type(trainer).__mro__:
        if not is_library_class(kind):
            for hook in vars(kind).keys() & DRAWING:
                refuse(
                    f"{kind.__name__}.{hook}", "would bypass Poisson sampling. Remove that override"
                )
    accelerator = trainer.accelerator
    if trainer.is_deepspeed_enabled or accelerator.mixed_precision == "fp16":
        name = "deepspeed" if trainer.is_deepspeed_enabled else "fp16"
        refuse(name, f"{REFUSED[name]}. Leave it out")
    if trainer.is_fsdp_enabled and accelerator.state.fsdp_plugin.fsdp_version != 2:
        refuse("FSDP 1", "flattens the parameters; FSDP2 does not")
    if trainer.args.n_gpu > 1:
        refuse("several GPUs in one process", "needs one process for each GPU. Use torchrun")
    if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        refuse(
            "tensor, context or sequence parallelism",
            "spreads one example over ranks. Use DDP or FSDP2",
        )
    if "Flattening" in type(trainer.data_collator).__name__:
        refuse(type(trainer.data_collator).__name__, f"{JOINS}. Use a collator that pads")
    if getattr(trainer.data_collator, "padding_free", False):
        refuse("a collator with padding_free", f"{JOINS}. Leave it out: the trainer pads no row")
    if getattr(trainer, "aux_loss_enabled", False):
        refuse("router_aux_loss_coef", "balances the experts over the whole batch. Set it to 0")


class _LocalPath(str):
    """An argument that `training_args.bin` keeps by its last part alone."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (Path(self).name,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LocalPath":
        return self


def hide_paths(args: Any) -> None:
    for name, value in vars(args).items():
        if isinstance(value, str | Path) and Path(value).is_absolute():
            vars(args)[name] = _LocalPath(value)
