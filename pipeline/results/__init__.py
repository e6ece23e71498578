"""What a researcher does with a run: watch it, steer it, read it, export it and forget an account."""
