"""Settings, graphs, connectors, the run directory and the command line. Only the command is public."""

__version__ = "0.3.0"
