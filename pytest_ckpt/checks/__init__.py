"""Fill a model, snapshot it, and turn differences into findings."""
