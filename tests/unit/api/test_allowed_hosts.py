"""Which Host headers `AccessControlMiddleware` accepts when the server is not bound to loopback."""

import asyncio

import pytest
from starlette.responses import Response

from batchscope.api.http.access_control import AccessControlMiddleware
from batchscope.settings import Settings


def get_status(middleware, host):
    messages = []

    async def send(message):
        messages.append(message)

    scope = {"type": "http", "path": "/", "headers": [(b"host", host.encode())]}
    asyncio.run(middleware(scope, None, send))
    return messages[0]["status"]


@pytest.mark.parametrize(
    ("allowed_hosts", "expected"), [("", [200, 200, 200]), ("a.example", [200, 403, 200])]
)
def test_hosts_beyond_loopback(allowed_hosts, expected):
    settings = Settings(host="0.0.0.0", allowed_hosts=allowed_hosts)
    middleware = AccessControlMiddleware(Response(), settings)
    hosts = ["a.example", "b.example", "192.0.2.1:8000"]
    assert [get_status(middleware, host) for host in hosts] == expected
