"""Measurements of a device and a backend: step times, profiles and output quality."""
