"""Records what the loop does, from the loader's batch to the loss."""
