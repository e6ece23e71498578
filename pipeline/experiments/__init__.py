"""Work on recordings and simulations: compare, simulate, demo and train."""
