"""Running models: recording, live early exit, generation and timing."""
