"""The stages of a run. Target labels never leave this package."""
