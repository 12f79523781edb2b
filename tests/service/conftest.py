from contextlib import closing

import pytest
from starlette.testclient import TestClient

from orchestrator.api.app import create_app
from orchestrator.service.service import Service
from orchestrator.service.settings import Settings


@pytest.fixture
def app(lab):
    with closing(Service(Settings.load(), "owner")) as service:
        yield create_app(service, "sesame", ["lab.example"])


@pytest.fixture
def api(app):
    return TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer sesame"})
