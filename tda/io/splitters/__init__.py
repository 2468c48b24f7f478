"""For each format, the code that copies the rows of one file into two."""
