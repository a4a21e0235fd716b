"""`locust -f loadtest/locustfile.py`; `--help` lists the workload's options."""

from batchscope_loadtest.locust.users import StreamingUser

__all__ = ["StreamingUser"]
