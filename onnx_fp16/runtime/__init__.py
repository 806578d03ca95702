"""Running models in onnxruntime. No other package starts a session."""
