"""Walking and editing graphs, element types, and passes that keep a model's results."""
