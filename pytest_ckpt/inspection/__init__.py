"""Judge checkpoints that already exist, from their files alone."""
