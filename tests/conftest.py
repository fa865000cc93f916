import contextlib
import os

import pytest
import torch

# TEST_DEVICE=cuda runs the tests on a GPU. Otherwise Triton's interpreter stands in for one.
if os.environ.get("TEST_DEVICE", "cpu") == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
else:
    torch.set_default_device(os.environ["TEST_DEVICE"])
    torch.backends.cudnn.conv.fp32_precision = "ieee"

with contextlib.suppress(ImportError):  # the GPU check does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", max_examples=25, deadline=None, derandomize=True, database=None,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
