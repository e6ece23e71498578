"""What `earshot train` makes: a classifier and a context model, stored as plain data."""
