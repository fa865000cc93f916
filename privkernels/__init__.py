"""Fused kernels and trainers for private machine learning in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

__all__ = [
    "PDSGD",
    "AdvRegConfig",
    "BatchMemoryManager",
    "CMIMConfig",
    "CMIMLoss",
    "DPCapConfig",
    "DPSGDConfig",
    "ExponentialGradClip",
    "ExponentialNoise",
    "HampConfig",
    "InfoScissorsConfig",
    "InfoScissorsLoss",
    "KDConfig",
    "LambdaGradClip",
    "LambdaNoise",
    "ModuleValidator",
    "NastyConfig",
    "NextTokenLosses",
    "NoiseStream",
    "PDSGDConfig",
    "PKDConfig",
    "PlainConfig",
    "Privacy",
    "PrivacyEngine",
    "PrivacyError",
    "PrivateStep",
    "SelenaConfig",
    "SplitConfig",
    "SplitModel",
    "StepGradClip",
    "StepNoise",
    "SyntheticConfig",
    "ViPConfig",
    "audit_deniability",
    "audit_distillation",
    "audit_extraction",
    "audit_inversion",
    "audit_membership",
    "audit_model_membership",
    "compare",
    "compare_layers",
    "describe",
    "evaluate",
    "export_encoder",
    "export_onnx",
    "export_split",
    "freeze_batch_norm",
    "get_epsilon",
    "get_noise_multiplier",
    "load",
    "losses",
    "ops",
    "predict",
    "private",
    "probe",
    "register_rule",
    "train",
    "tune_dpcap",
    "tune_dpsgd",
    "tune_pdsgd",
    "verify",
]

if TYPE_CHECKING:
    from . import losses, ops
    from .audit.distillation import audit_distillation
    from .audit.extraction import audit_extraction
    from .audit.inversion import audit_inversion
    from .audit.membership import audit_membership, audit_model_membership
    from .deploy.comparison import compare
    from .deploy.describe import describe
    from .deploy.evaluation import evaluate, predict
    from .deploy.export import export_split
    from .deploy.onnx import export_onnx
    from .deploy.predictor import load
    from .dp import (
        BatchMemoryManager,
        ExponentialGradClip,
        ExponentialNoise,
        LambdaGradClip,
        LambdaNoise,
        ModuleValidator,
        NextTokenLosses,
        PrivacyEngine,
        PrivacyError,
        PrivateStep,
        StepGradClip,
        StepNoise,
        freeze_batch_norm,
        get_epsilon,
        get_noise_multiplier,
        register_rule,
        verify,
    )
    from .grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping  # noqa: F401
    from .integrations.hf import private
    from .integrations.privacy import Privacy
    from .methods import (
        AdvRegConfig,
        CMIMConfig,
        DPCapConfig,
        DPSGDConfig,
        HampConfig,
        InfoScissorsConfig,
        KDConfig,
        NastyConfig,
        PDSGDConfig,
        PKDConfig,
        PlainConfig,
        SelenaConfig,
        SplitConfig,
        SyntheticConfig,
        ViPConfig,
    )
    from .methods.cmim.loss import CMIMLoss
    from .methods.dpcap.finished import export_encoder
    from .methods.dpcap.probes import probe
    from .methods.dpcap.search import tune_dpcap
    from .methods.dpsgd.search import tune_dpsgd
    from .methods.infoscissors.loss import InfoScissorsLoss
    from .methods.pdsgd.optimizer import PDSGD
    from .methods.pdsgd.replay import audit_deniability
    from .methods.pdsgd.search import tune_pdsgd
    from .methods.registry import train
    from .models.split import SplitModel
    from .ops.noise import NoiseStream
    from .similarity import compare_layers

_HOMES = {
    "NoiseStream": ".ops.noise",
    "evaluate": ".deploy.evaluation",
    "predict": ".deploy.evaluation",
    "compare": ".deploy.comparison",
    "train": ".methods.registry",
    "describe": ".deploy.describe",
    "export_onnx": ".deploy.onnx",
    "load": ".deploy.predictor",
    "export_encoder": ".methods.dpcap.finished",
    "probe": ".methods.dpcap.probes",
    "tune_dpcap": ".methods.dpcap.search",
    "tune_dpsgd": ".methods.dpsgd.search",
    "PDSGD": ".methods.pdsgd.optimizer",
    "audit_deniability": ".methods.pdsgd.replay",
    "tune_pdsgd": ".methods.pdsgd.search",
    "audit_membership": ".audit.membership",
    "audit_model_membership": ".audit.membership",
    "CMIMLoss": ".methods.cmim.loss",
    "compare_layers": ".similarity",
    "audit_distillation": ".audit.distillation",
    "InfoScissorsLoss": ".methods.infoscissors.loss",
    "SplitModel": ".models.split",
    "audit_inversion": ".audit.inversion",
    "export_split": ".deploy.export",
    "audit_extraction": ".audit.extraction",
    "Privacy": ".integrations.privacy",
    "private": ".integrations.hf",
    # At the top as in Opacus, but not in __all__: new code should use PrivacyEngine.
    "GradSampleModule": ".grad_sample",
    "GradSampleModuleFastGradientClipping": ".grad_sample",
}
_OPACUS_MODULES = (
    "accountants", "data_loader", "distributed", "grad_sample", "layers", "optimizers",
    "privacy_engine", "schedulers", "utils", "validators",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    # Loaded on use, so that the command line answers --help without importing torch.
    if name in ("dp", "ops", "losses", "sklearn", *_OPACUS_MODULES):
        return importlib.import_module(f".{name}", __name__)
    if name in __all__ or name in _HOMES:
        home = _HOMES.get(name, ".methods" if name.endswith("Config") else ".dp")
        return getattr(importlib.import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
