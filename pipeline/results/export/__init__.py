"""Copies of a run's tables for other tools and other people, each with a note of where it came from."""
