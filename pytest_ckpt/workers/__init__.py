"""Isolated processes: the warm server, groups of ranks, and what to say when they die."""
