"""Replay: put recorded posts in window order on disk, featurise them in parallel, then play them in order."""
