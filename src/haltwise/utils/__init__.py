"""What every other package shares: errors, settings, results, files, imports, devices and progress."""
