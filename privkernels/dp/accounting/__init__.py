"""From what was released to ε, and from a budget to the noise."""

from .ledger import Accountant, CorrelatedRun

__all__ = ["Accountant", "CorrelatedRun"]
