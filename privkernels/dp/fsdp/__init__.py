"""A private model under FSDP2."""
