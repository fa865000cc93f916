from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ...training.config import TrainConfig

if TYPE_CHECKING:
    from ...training.method import Method


@dataclass(kw_only=True)
class PlainConfig(TrainConfig):
    """Ordinary training, with no privacy: the baseline for every other method."""

    method: ClassVar[str] = "plain"

    def _method_class(self) -> "type[Method]":
        from .step import Plain

        return Plain
