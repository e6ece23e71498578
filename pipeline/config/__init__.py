"""What a user can set: the shared settings, the study file and reading options."""
