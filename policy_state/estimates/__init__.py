"""What policies remember about accounts, and the mathematics that several of them share."""
