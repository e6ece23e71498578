"""Plain functions over blocks of posts. Their Beam wrappers, the public part, are in `transforms.beam`."""
