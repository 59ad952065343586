"""Reads preference data, tokenizes it and packs it. Nothing here knows about models or DeepSpeed."""
