"""Run a training script as its launcher would, small, harmless and watched."""
