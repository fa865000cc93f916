"""What the Triton and CUDA back ends share. Nothing here waits for the device."""
