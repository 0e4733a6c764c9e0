"""The one training loop and the jobs that run it."""
