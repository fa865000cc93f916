"""Opacus's data module."""

import copy
from typing import Any

from .sampling import DPDataLoader, Generator


class DPLightningDataModule:
    """Gives a copy of `datamodule` whose training loader draws Poisson batches.

    It is of the given one's class, from whichever of Lightning's two packages. Pass its loader to
    `make_private` in `configure_optimizers`, and Lightning will train on that loader's draws.
    `generator` is for tests.
    """

    def __new__(cls, datamodule: Any, generator: Generator = None) -> Any:
        kind = type(datamodule)

        def train_dataloader(self: Any) -> DPDataLoader:
            if self._dp_loader is None:
                plain = kind.train_dataloader(self)
                self._dp_loader = DPDataLoader.from_data_loader(plain, generator=generator)
            return self._dp_loader.successor or self._dp_loader

        module = copy.copy(datamodule)
        module.__class__ = type(
            f"DP{kind.__name__}", (kind,), {"train_dataloader": train_dataloader}
        )
        module.datamodule, module._dp_loader = datamodule, None
        return module
