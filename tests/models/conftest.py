import os

import pytest


@pytest.fixture
def clean_environment(monkeypatch):
    """Forget the keys, URLs and proxies of whoever runs the tests."""
    for name in list(os.environ):
        if name.upper().endswith(
            ("_API_KEY", "_BASE_URL", "_PROXY", "RETINUE_MODEL")
        ) or name.startswith(("AWS_", "GOOGLE_", "ANTHROPIC_", "OPENAI_", "AZURE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("retinue.models.http.FIRST_BACKOFF", 0.0)
