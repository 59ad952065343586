"""Rows to token ids to packs. Knows no model or engine."""
