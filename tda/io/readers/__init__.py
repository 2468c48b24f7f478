"""One module for each input format. Each parses an `InputSource` into records."""
