"""Scoring with a language model: multiple-choice questions, and every token of a text."""
