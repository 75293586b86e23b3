"""What every other package shares: errors, settings, files, devices, processes and progress."""
