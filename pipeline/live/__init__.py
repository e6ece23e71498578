"""A live study at work: its streaming pipeline, its archiver, and running them together."""
