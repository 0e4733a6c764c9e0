"""The run directory and the files stored in it."""
