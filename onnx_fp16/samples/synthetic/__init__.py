"""Seeded inputs that a model accepts: samples where the user gives none, and probes for token inputs."""
