"""Settings of the Hugging Face Hub client. These tests make no request."""

import pytest
from huggingface_hub import constants

from oodscope.models.backbones.hub import configure_hub_client

SECONDS_PER_DAY = 24 * 60 * 60


@pytest.fixture(autouse=True)
def default_hub_constants(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)


@pytest.mark.parametrize(("timeout_seconds", "expected"), [(10, 10), (365 * SECONDS_PER_DAY, SECONDS_PER_DAY)])
def test_etag_timeout_is_capped_at_one_day(monkeypatch, timeout_seconds, expected):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout_seconds)
    configure_hub_client()
    actual = constants.HF_HUB_ETAG_TIMEOUT
    assert actual == expected


def test_telemetry_is_disabled_by_default():
    configure_hub_client()
    assert constants.HF_HUB_DISABLE_TELEMETRY


def test_telemetry_environment_variable_is_respected(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    configure_hub_client()
    assert not constants.HF_HUB_DISABLE_TELEMETRY
