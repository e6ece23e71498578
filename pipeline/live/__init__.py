"""A live study: its file, its streaming pipeline, its archiver, and running them together."""
