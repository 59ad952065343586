"""Judges, which compare two answers to a conversation or rate one. judge.py has the interface."""
