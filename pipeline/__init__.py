"""Settings, graphs, connectors, the run directory and the command line. Only the command is public."""
