"""A diffusers pipeline as one graph for each of its models."""
