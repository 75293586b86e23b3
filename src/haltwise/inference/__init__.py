"""Running models: recording, live early exit, timing, scoring and generation."""
