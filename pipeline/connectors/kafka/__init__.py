"""Capture from someone else's Kafka topic."""
