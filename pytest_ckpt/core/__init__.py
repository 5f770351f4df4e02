"""Plain data. Imports nothing of the project, and neither torch nor pytest."""
