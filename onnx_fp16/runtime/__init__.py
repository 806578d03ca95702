"""Running models: providers, the fp16 simulation, samples, and comparing outputs."""
