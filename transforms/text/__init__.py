"""Cleaning and tokenising the text of messages."""
