"""What a researcher does before a study, on recordings: preview, label, train, compare, simulate and the demo."""
