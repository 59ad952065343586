"""Replies from a language model, decoded in this process or fetched from a server."""
