"""Kafka: settings, clients, topics, leases, and a real broker on this machine."""
