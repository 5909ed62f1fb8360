"""What comes from an AWS profile, and what from variables. No request is made."""

import os
from pathlib import Path

import pytest

from rlstats import RlstatsError
from rlstats.files.remote.backend import Address
from rlstats.files.remote.buckets import _aws_settings

CONFIG = """
[default]
region = north
endpoint_url = http://127.0.0.1/all
[profile own]
endpoint_url = http://127.0.0.1/all
services = local
[services local]
s3 =
  endpoint_url = http://127.0.0.1/s3
"""
NO_ENDPOINT, NO_KEYS = {"AWS_ENDPOINT_URL": ""}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.fixture
def settings(monkeypatch):
    def of(variables, anonymous=False):
        Path(os.environ["AWS_CONFIG_FILE"]).write_text(CONFIG)
        for name, value in {"BOTO_CONFIG": os.devnull, **variables}.items():
            monkeypatch.setenv(name, value)
        return _aws_settings(Address("s3://lab", "", anonymous))

    return of


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (NO_KEYS, {}),
        (NO_ENDPOINT, {"endpoint": "http://127.0.0.1/all"}),
        (NO_ENDPOINT | {"AWS_REGION": ""}, {"endpoint": "http://127.0.0.1/all", "region": "north"}),
        (NO_ENDPOINT | {"AWS_PROFILE": "own"}, {"endpoint": "http://127.0.0.1/s3"}),
    ],
)
def test_a_profile_fills_in_what_the_variables_leave_open(settings, variables, expected):
    assert settings(variables, anonymous=True) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [(NO_KEYS, "no AWS credentials"), (NO_KEYS | {"AWS_PROFILE": "x"}, "profile 'x'")],
)
def test_what_is_missing_is_named(settings, variables, message):
    with pytest.raises(RlstatsError, match=message):
        settings(variables)
