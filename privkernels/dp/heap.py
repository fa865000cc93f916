"""Keeps a step's freed memory for the next step, as torch does on a GPU."""

import ctypes
import functools
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "GLIBC_TUNABLES")


@functools.cache
def keep_freed_memory() -> None:
    """A private step frees all its layers at once, so glibc hands them back to the system and
    faults them in again: a tenth of DP-Cap Tiny's step. The user's own settings are left alone."""
    if platform.libc_ver()[0] == "glibc" and not os.environ.keys() & SETTINGS:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_THRESHOLD, 2**25)  # where it would have risen to, but for the line above
