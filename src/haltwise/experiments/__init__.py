"""Recipes, and the one pipeline that every run goes through: train if need be, record, analyse and time."""
