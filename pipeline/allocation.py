"""Settings of memory management for Earshot's own processes. A program that imports Earshot keeps its own."""

import atexit
import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_allocation() -> None:
    """Call this before importing Arrow or Beam."""
    # A block is tens of thousands of tuples with no cycles, and each collection would walk all of Beam's modules too.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # or Python would take those modules apart, object by object, just before it exits
    if platform.libc_ver()[0] == "glibc":
        # By default every window's temporary arrays go back to the system, and are faulted in again for the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # so that Arrow's blocks are reused too
