"""Divergences, pair losses and the theory of generators. Nothing here knows about models or data."""
