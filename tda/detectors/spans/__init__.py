"""Locate the machine-written passages of a document from its token scores."""
