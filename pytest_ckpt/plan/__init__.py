"""From options and hooks to jobs, and from findings to an outcome."""
