"""What a run leaves behind: Parquet tables and a summary, the same for replay and live capture."""
