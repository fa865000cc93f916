"""The path from the loader to the loss, and its check. docs/architecture.md walks through it."""
