"""Skipping what this machine cannot run. CI must run everything, so there a skip is a failure."""

import os

import pytest


def missing(what, install):
    message = f"{what} is missing. Install it with: {install}"
    if os.environ.get("CI") == "true":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)
