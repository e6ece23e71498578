"""`earshot compare`: featurise a recording once, play several policies on it, and judge them against baselines."""
