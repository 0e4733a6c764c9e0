"""Studies, trials and selection rules."""
