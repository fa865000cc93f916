"""Checks that no unit changes what another adds. docs/architecture.md walks through them."""
