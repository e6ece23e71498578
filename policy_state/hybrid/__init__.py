"""The parts of the hybrid policy: what a window shows, what is kept of it, and the model that weighs it."""
