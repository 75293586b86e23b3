"""The looped-model protocol, the architectures and their checkpoint formats."""
