"""Alerts reach Slack, Discord and Teams, and a name stays text there."""

import json
from types import SimpleNamespace

import pytest

from ckptflow.notify import webhook
from ckptflow.notify.services import CUT_SHORT, service_at
from ckptflow.notify.webhook import WebhookError, body_of, post, post_finding
from tests.notify.chats import CHATS, Chat, connector_error
from tests.support import ckptflow
from tests.watching.saving import save

NAME = "@everyone <!here> <at>a **b** ````[c](d) :x: & {{DATE(2017-02-14T06:00:00Z)}} 模型"
COMMANDS = "; ".join(f"To see: `ckptflow status {'long' * 50} --step {n}000`" for n in range(99))
TEXTS = [NAME, "\N{ROCKET}" * 9000, "&`" * 9000, "`" * 1900, "x" * 1900, COMMANDS]


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=(taken := []).append))
    return taken


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.quick_cases(1)
def test_a_finding_and_the_doctors_test_arrive_as_written(kind, monkeypatch):
    save(10, weight=1.0), save(20, weight=float("nan"))
    with Chat(kind) as chat:
        monkeypatch.setenv("CKPTFLOW_WEBHOOK", chat.url)
        ckptflow("archive", "out", "--name", NAME)
        doctor = ckptflow("doctor", "--test-webhook")

    alert, test = chat.shown
    assert alert.startswith(f"error: bad_values in {NAME}, checkpoint-20: ")
    assert (test, "secret" in doctor.out) == ("This is a test from ckptflow doctor.", False)
    if kind != "connector":  # any other URL may be a program's that reads the plain fields
        assert chat.bodies[0]["finding"]["text"] == alert


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.quick_cases(2)
def test_a_long_alert_arrives_with_no_half_command(kind):
    with Chat(kind) as chat:
        for text in TEXTS:
            post_finding(chat.url, {"text": text})

    for text, shown in zip(TEXTS, chat.shown, strict=True):
        assert shown == text or (shown.endswith(CUT_SHORT) and shown[:400] == text[:400])
    assert chat.shown[-1].endswith(f"000`; To see{CUT_SHORT}")


@pytest.mark.parametrize(
    ("kind", "path", "sent_to"),
    [
        ("workflow", "/relay?key=1#Teams", "/relay?key=1"),
        ("slack", "/relay#slack", "/relay"),
        ("discord", "/relay#discord", "/relay?wait=true"),
        ("discord", "/proxy/api/v10/webhooks/1/a", "/proxy/api/v10/webhooks/1/a?wait=true"),
        (
            "discord",
            "/api/webhooks/1/a/slack?thread_id=2",
            "/api/webhooks/1/a?thread_id=2&wait=true",
        ),
    ],
)
def test_through_a_relay_or_another_address(kind, path, sent_to):
    with Chat(kind, path) as chat:
        post(chat.url, NAME)
    assert (chat.shown, chat.paths) == ([NAME], [sent_to])


def test_any_other_url_gets_the_plain_fields_alone():
    text = "<a> " * 9000
    assert json.loads(body_of(service_at("http://127.0.0.1/api/hook#a"), text, {"step": 1})) == {
        "text": "&lt;a&gt; " * 9000,
        "mrkdwn": False,
        "finding": {"step": 1},
    }


@pytest.mark.parametrize(
    ("kind", "refusals", "expected"),
    [
        ("discord", [(429, "{}", "0.25"), (429, "{}", "900")], [0.25, 30]),
        ("slack", [(503, "", "Fri, 01 Jan 2027 00:00:00 GMT")] * 2, webhook.RETRY_DELAYS),
        ("connector", [(200, connector_error(429), None)], webhook.RETRY_DELAYS[:1]),
    ],
)
def test_a_busy_service_is_waited_for(kind, refusals, expected, pauses):
    with Chat(kind) as chat:
        chat.refusals += refusals
        post(chat.url, "text")
    assert (chat.shown, pauses) == (["text"], expected)


def test_a_refusal_in_the_guise_of_success_is_an_error(pauses):
    with Chat("connector") as chat, pytest.raises(WebhookError, match="answered 403"):
        chat.refusals += [(200, connector_error(403), None)]
        post(chat.url, "text")
    assert pauses == []


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/other", *(path for _, path in CHATS.values())])
def test_prefects_automation_makes_the_same_bodies(path):
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    from ckptflow.deployments.automations import template_of

    service = service_at(path)
    source = template_of(service, "payload.text", "payload")
    template = ImmutableSandboxedEnvironment().from_string(source)
    for text in [*TEXTS, '"\\ {{ 7 * 7 }} \0shown\0 "FINDING"']:
        finding = {"text": text, "step": 1}
        expected = body_of(service, text, finding)
        assert json.loads(template.render(payload=finding)) == json.loads(expected)
