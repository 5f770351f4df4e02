"""The steps that scenarios are made of: build, record, save, load."""
