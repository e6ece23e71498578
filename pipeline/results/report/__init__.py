"""The report: one page on what a run caught, from whom, and how."""
