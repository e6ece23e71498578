"""Remove an account from a run and keep it out. The run remembers only hashes of the names that it must not hold."""
