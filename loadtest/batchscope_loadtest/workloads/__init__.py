"""The requests that a load test sends: synthetic prompts, prompt files and traces."""
