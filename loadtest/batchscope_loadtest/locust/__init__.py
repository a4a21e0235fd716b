"""The Locust integration."""
