"""Training: the objectives, the optimiser, the loop, and resuming."""
