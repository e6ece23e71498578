"""Decide what is on topic, by keywords, meaning, a trained model or a user's function; and infer contexts."""
