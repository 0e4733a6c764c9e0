"""Options, recipes and the schema of their keys."""
