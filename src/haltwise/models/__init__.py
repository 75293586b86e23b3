"""The model families, with their forward passes and their checkpoint formats."""
