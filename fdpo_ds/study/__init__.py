"""A grid of training runs, their evaluations and one report."""
