"""Half precision on a CPU that has none, and measuring the values inside a running graph."""
