"""The ways to say what is on topic, behind the one interface in `topic.py`."""
