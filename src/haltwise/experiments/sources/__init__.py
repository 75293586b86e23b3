"""The sources of a job: each kind of model that it can train, and a model that exists."""
