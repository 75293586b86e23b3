"""Recipes, grids and launching: runs the other packages in order."""
