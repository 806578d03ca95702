"""Decides the precision of every node and stored tensor, and applies that. Never runs a model."""
