"""Aggregates engine reports into running totals, for the Prometheus metrics and the live page."""
