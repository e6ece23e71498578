"""A study as its researcher handles it: the file, checking it, and steering."""
