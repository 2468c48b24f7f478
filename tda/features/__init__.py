"""Compute graph, barcode and pattern features from attention maps."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tda.features.attention import from_attention

__all__ = ["from_attention"]


def __getattr__(name: str) -> Any:
    """Import torch and Numba lazily, so that importing the settings stays fast."""
    if name == "from_attention":
        from tda.features.attention import from_attention

        return from_attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
