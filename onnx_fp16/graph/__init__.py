"""Walking and editing graphs, the flow of values through them, and passes that keep a model's results."""
