"""Golden checkpoints on disk."""
