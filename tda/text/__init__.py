"""Clean texts, detect their content type and cut them into windows. Imports no torch."""
