"""The demo's controls: its load generator, scenarios and setting overrides."""
