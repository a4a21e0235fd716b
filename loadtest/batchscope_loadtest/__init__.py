"""Load testing for any OpenAI-compatible server: workloads, Locust users, sweeps and reports."""
