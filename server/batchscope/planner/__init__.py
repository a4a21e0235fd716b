"""Predicts the speed and cost of a deployment under a load, without a device or torch."""
