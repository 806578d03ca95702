"""Improves a plan by running the model: measured ranges, rescaling and repair."""
