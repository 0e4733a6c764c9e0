"""Label-free model selection: scores, the ensemble vote and the guard."""
