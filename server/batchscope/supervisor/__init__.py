"""The HTTP process's connection to the engine process, and restarts. Imports no torch."""
