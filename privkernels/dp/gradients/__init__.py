"""Per-example gradients in one backward pass. docs/architecture.md walks through the files."""

from . import einsum, recurrent  # noqa: F401 (they register their rules)
