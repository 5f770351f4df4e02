"""Tiny models of every transformers architecture, and inputs for them."""
