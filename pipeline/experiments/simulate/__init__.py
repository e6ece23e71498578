"""The published synthetic experiments, played by the same policies that run on real streams."""
