"""File systems, and the whole format of a run: tables, summary, checkpoints and orders."""
