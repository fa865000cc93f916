"""Importing this installs the simulated GPU for good: only tests/simulated/cases_*.py may."""

import pytest
import torch

from privkernels.bench import simulation

machine = simulation.install()
GPU, OTHER = (torch.device(simulation.NAME, index) for index in range(2))


@pytest.fixture(autouse=True)
def true_values(monkeypatch):
    """The CPU's kernels stand in for Triton's, which the simulation only counts."""
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "cpu")
    machine.reset()


def syncs_of(action):
    machine.reset()
    action()
    return dict(machine.syncs)
