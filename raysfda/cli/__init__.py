"""The raysfda command."""
