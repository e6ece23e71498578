"""Replay: read and classify recorded posts in parallel, put them in window order, and play them as if live."""
