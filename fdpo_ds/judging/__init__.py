"""Judges of a model's answers."""
