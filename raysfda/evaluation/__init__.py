"""Accuracy and linear probes."""
