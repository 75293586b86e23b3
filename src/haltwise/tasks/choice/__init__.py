"""Multiple-choice questions: the six benchmarks, and the user's own files."""
