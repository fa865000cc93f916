"""Per-example gradients in one backward pass. docs/architecture.md walks through the files."""
