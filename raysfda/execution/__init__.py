"""Runners, which execute jobs in this process or on Ray."""
