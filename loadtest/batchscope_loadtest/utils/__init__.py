"""Output files and signal handling."""
