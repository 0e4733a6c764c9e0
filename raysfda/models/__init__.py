"""The classifier, its model directory, and model import and export."""
