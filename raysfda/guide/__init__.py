"""The guide: a frozen model's embedding of the target, its neighbor graph and label propagation."""
