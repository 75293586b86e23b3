"""The kinds of input: how each is given, read from a file, and batched. `base.Inputs` is the interface."""
