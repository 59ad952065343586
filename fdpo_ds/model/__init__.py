"""A pack in, log-probs out. Knows no engine."""
