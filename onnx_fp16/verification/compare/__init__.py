"""Holds one output against its reference."""
