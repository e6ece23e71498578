"""Decide what is on topic, and infer contexts: cleaning, keywords, topics and models."""
