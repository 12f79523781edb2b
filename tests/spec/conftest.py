import textwrap

import pytest

from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.resolve import resolve


@pytest.fixture
def arms(lab):
    """Resolve the text of a campaign file into specs, by name. With None, the file as it is."""

    def resolve_text(text, *overrides, name="campaign.yaml"):
        path = lab.project / name if text is None else lab.write(name, textwrap.dedent(text))
        return {arm.spec.name: arm.spec for arm in resolve(read_document(path), lab.home, overrides)}

    return resolve_text
