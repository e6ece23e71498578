"""`earshot demo`: a synthetic social network, and a replay of it."""
