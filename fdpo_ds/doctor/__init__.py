"""`fdpo doctor`: whether this machine can train, and how fast."""
