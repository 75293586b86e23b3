"""The looped Transformer for sequence tasks: the paper's model, and small ones that learn on a laptop."""
