"""Seeded inputs that a model accepts, for when the user gives no samples."""
