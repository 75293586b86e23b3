"""Frontiers, refitted gates, the diagnosis and calibration. All of it works on records alone."""
