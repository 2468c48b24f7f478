"""The versions of the text clean-up. A detector always uses the version that it was trained with."""

CLEANUP_VERSIONS = (1, 2, 3, 4, 5)
CLEANUP_VERSION = CLEANUP_VERSIONS[-1]
