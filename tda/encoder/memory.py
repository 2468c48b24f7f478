"""Configure memory management in a process that loads models. Imports no torch, which reads its setting on import."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def configure_huge_pages() -> None:
    """Enable transparent huge pages. Each large tensor is a new mapping, whose page faults cost as much as a copy."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def skip_garbage_collection() -> Iterator[None]:
    """Collect no garbage in this block. On first use, also exempt all existing objects from later collections.

    Importing torch creates a million long-lived objects, and scanning them would take a fifth of a short run's time.
    """
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
            atexit.register(_unfreeze_for_triton)
        gc.enable()


def _unfreeze_for_triton() -> None:
    if "triton" in sys.modules:  # it prints every object that is not collected at exit as a leak
        gc.unfreeze()
