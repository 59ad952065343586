"""Divergences and the loss. Knows only tensors and maths."""
