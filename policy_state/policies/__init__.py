"""One module per policy, named after it. Code that policies share lives outside this package."""
