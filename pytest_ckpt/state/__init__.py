"""A model by value: its tensors, ties and settings, and how two of them differ."""
