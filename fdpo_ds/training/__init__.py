"""A training run: its job, the reference pass, the loop, tracking passes and checkpoints."""
