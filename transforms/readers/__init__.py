"""Posts from the files and records that researchers have, recognised from their content."""
