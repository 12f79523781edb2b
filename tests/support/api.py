"""Fixtures for the HTTP API, served in this process."""

import pytest


@pytest.fixture
def app(lab):
    from orchestrator.api.app import create_app
    from orchestrator.service.context import open_context
    from orchestrator.service.service import Service
    from orchestrator.service.settings import InstallationSettings

    with Service(open_context(InstallationSettings.load(), "owner")) as service:
        yield create_app(service, "sesame", ["lab.example"])


@pytest.fixture
def api(app):
    from starlette.testclient import TestClient

    return TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer sesame"})
