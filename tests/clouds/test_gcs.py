"""What only Google's cloud has. No test runs its default chain of credentials."""

import json

import google.auth
import pytest
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.credentials import Credentials

from ckptflow.errors import AccessDeniedError, StoreError, TransientStoreError
from ckptflow.stores.gcs import writer
from tests.clouds.stand_in import StandIn
from tests.clouds.test_buckets import filled, holds, opened, parts_of
from tests.stores import cycle

pytestmark = pytest.mark.slow


class Tokens(StandIn):
    token = "first"

    def answer(self, request):
        body = {"access_token": self.token, "expires_in": 3600, "error": "invalid_grant"}
        return 200 if self.token else 400, {}, json.dumps(body).encode()


@pytest.fixture
def no_emulator(gcs, monkeypatch):
    """The SDK's variable for an endpoint that does take credentials."""
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.address(gcs.server.port))
    monkeypatch.setattr(google.auth, "default", None)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")


def test_credentials_are_renewed_and_their_loss_is_an_outage(gcs, no_emulator, monkeypatch):
    with Tokens() as tokens:
        secrets = {"refresh_token": "r", "client_id": "i", "client_secret": "s"}
        given = Credentials(None, token_uri=f"http://127.0.0.1:{tokens.port}/", **secrets)
        monkeypatch.setattr(google.auth, "default", lambda scopes: (given, None))
        for tokens.token in ("first", "second"):
            gcs.server.token = tokens.token
            assert opened(gcs).list("").objects == []
        gcs.server.token, tokens.token = "third", None
        with pytest.raises(TransientStoreError, match="credential service"):
            opened(gcs).list("")
        with pytest.raises(AccessDeniedError, match="no usable credentials"):
            opened(gcs, "never-opened").list("")


def test_without_credentials_the_remedy_is_named(gcs, no_emulator, monkeypatch):
    def none(scopes):
        raise DefaultCredentialsError("none")

    monkeypatch.setattr(google.auth, "default", none)
    with pytest.raises(AccessDeniedError, match="application-default login"):
        opened(gcs).list("")


def test_an_emulator_must_be_a_url(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "none")
    with pytest.raises(StoreError, match="not a valid URL"):
        opened(gcs).list("")


def test_parts_of_any_number_are_not_left_to_soft_delete(gcs, monkeypatch):
    monkeypatch.setattr(writer, "FAN_IN", 3)
    filled(opened(gcs), parts := parts_of(29)).commit()
    assert holds(gcs, parts) and gcs.names("") == ["top/big"]
    assert gcs.server.buckets[gcs.name].soft_deleted == []


def test_parts_that_vanish_or_are_of_another_class_are_sent_again(gcs):
    bucket, parts = opened(gcs), parts_of(3)
    filled(bucket, parts, storage_class="COLDLINE")
    unfinished = filled(bucket, parts, resume=True)
    gcs.delete(next(name for name in gcs.names("") if "DEFAULT" in name))
    unfinished.commit()
    assert holds(gcs, parts) and gcs.names("") == ["top/big"]


def test_one_write_a_second_loses_no_count(gcs):
    gcs.server.write_gap = 1
    cycle.count_at_once(gcs.location, processes=1, turns=2)


@pytest.mark.parametrize(
    ("is_versioned", "condition", "warned"),
    [
        (False, {"age": 30}, {"lifecycle"}),
        (False, {"age": 30, "matchesPrefix": ["other/", "top/runs/"]}, {"lifecycle"}),
        (False, {"age": 7, "matchesPrefix": ["top/.ckptflow-uploads/"]}, set()),
        (True, {"age": 30, "matchesPrefix": ["other/"]}, {"versioning"}),
        (True, {"daysSinceNoncurrentTime": 7}, set()),
    ],
)
def test_doctor_judges_the_rules(gcs, is_versioned, condition, warned):
    gcs.server.buckets[gcs.name].settings |= {
        "versioning": {"enabled": is_versioned},
        "softDeletePolicy": {"retentionDurationSeconds": "604800"},
        "lifecycle": {"rule": [{"action": {"type": "Delete"}, "condition": condition}]},
    }
    checks = {check.name: check for check in opened(gcs).diagnose(None)}
    assert {name for name, check in checks.items() if check.verdict != "ok"} == warned
    assert "versioning" in warned or "Soft delete" in checks["versioning"].message
    assert opened(gcs).traits.keeps_deleted() == is_versioned
