"""Static checks of docker-compose.yml and the Dockerfile."""

import re

import pytest
import yaml

from support.servers import REPOSITORY_ROOT

COMPOSE_SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]


@pytest.mark.parametrize("service", COMPOSE_SERVICES.values(), ids=list(COMPOSE_SERVICES))
def test_service_has_pinned_image_healthcheck_and_loopback_ports(service):
    assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
    assert service["healthcheck"]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    for volume in service.get("volumes", []):
        source = volume.split(":")[0]
        if source.startswith("."):
            assert (REPOSITORY_ROOT / source).exists()


def test_dockerfile_copies_existing_paths_and_does_not_run_as_root():
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    source_paths = [
        path
        for arguments in re.findall(r"^COPY (.*)", dockerfile, re.MULTILINE)
        for path in arguments.split()[:-1]
    ]
    assert source_paths
    assert all((REPOSITORY_ROOT / path).exists() for path in source_paths)
    assert "\nUSER batchscope\n" in dockerfile
