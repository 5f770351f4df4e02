"""Run jobs and functions in worker processes, and keep what failed."""
