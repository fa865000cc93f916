"""torch.compile for a private model. docs/architecture.md says how the parts fit."""
