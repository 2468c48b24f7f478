"""Labels, splits and metrics, on arrays."""
