"""Text generation in which each token exits at its own depth."""
