"""Numba decorators and argument conversion for the kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba.extending
import numpy as np
from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class _KernelCache(FunctionCache):
    """Numba's disk cache, which here loads machine code without first registering every function that Numba supports.

    That registration imports scipy.linalg and takes 0.4 seconds. Only the compiler needs it, and does it itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point, which Python calls, and cache it on disk if a cache directory is writable.

    Numba keys its cache on the defining file and the signature alone. So a kernel calls only helpers from the same
    file, or from the files whose checksum `get_set_dtype` puts in the signature. A prefetch is exempt, since it
    changes no result. After changing a constant that kernels import, delete `__pycache__`.
    """
    dispatcher: Any = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no directory is writable, so each process compiles for itself
        dispatcher._cache = _KernelCache(function)
    return dispatcher


# A function inlined into kernels. It cannot allocate, which avoids atomic reference counting on its arrays.
_HELPER_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel_helper = njit(forceinline=True, error_model="numpy", **_HELPER_OPTIONS)
# The same, but called unless it is small. Its loops do not compete for registers with the variables of its caller.
kernel_subroutine = njit(error_model="numpy", **_HELPER_OPTIONS)

# Typed as they behave in a kernel. Unlike `int`, `as_int` gives unsigned values and literals one common type.
as_int = cast(Callable[[Any], int], np.int64)
intrinsic = cast(Callable[[Any], Any], numba.extending.intrinsic)


def as_input(array: np.ndarray, dtype: type | np.dtype) -> np.ndarray:
    """Return `array` as contiguous, read-only `dtype`. Numba recompiles a kernel for each layout or mutability."""
    view = np.ascontiguousarray(array, dtype).view()
    view.setflags(write=False)
    return view
