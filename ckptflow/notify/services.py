"""What each chat service needs in order to show an alert, and to show it as mere text.

No one body suits all: Teams needs `attachments`, which mean something else to Slack and Discord.
A service is known by its URL's path, which a proxy keeps, or by an ending such as `#teams`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

Json = dict[str, object]
Escapes = tuple[tuple[str, str], ...]

PLAIN_ESCAPES: Escapes = (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"))  # as Slack has them
BEFORE_A_COMMAND = ": `"
CUT_SHORT = " ... (cut short; ckptflow status has the rest)"
_UNSEEN = "\N{ZERO WIDTH SPACE}"


class Service(NamedTuple):
    name: str
    path: str  # a pattern
    fields: Callable[[str], Json]  # its own, given the text
    escapes: Escapes = ()
    longest: int = 1900  # characters. Discord takes 2,000, and Teams 28 kB at up to 12 bytes each.
    room: int = 10**9  # bytes. The plain fields are left out of a body that would be larger.


def plain_fields(text: str, finding: object = None) -> Json:
    """What the manual promises. Any URL may lead to a program that reads it, whatever its path."""
    return {"text": text, "mrkdwn": False} | ({"finding": finding} if finding else {})


def _slack(text: str) -> Json:
    """In `text`, Slack would still make links of addresses and pictures of `:names:`."""
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    return {"blocks": [block], "unfurl_links": False, "unfurl_media": False}


def _discord(text: str) -> Json:
    return {"content": f"```\n{text}\n```", "allowed_mentions": {"parse": []}}


def _teams(text: str) -> Json:
    """Unlike a TextBlock, a TextRun knows no Markdown."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [block], "msteams": {"width": "Full"}}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment | {"contentUrl": None}]}


_CARD_FUNCTIONS = tuple(("{{" + name, "{{" + _UNSEEN + name) for name in ("DATE(", "TIME("))
_DISCORD = Service(
    "Discord", r"/api(/v\d+)?/webhooks/\d+/[\w-]+(/slack)?/?$", _discord, (("``", f"`{_UNSEEN}`"),)
)
_SERVICES = (
    Service("Slack", r"/services/T\w+/B\w+/", _slack, PLAIN_ESCAPES, longest=2900),  # of 3,000
    _DISCORD,
    Service("Teams", r"/triggers/manual/paths/invoke", _teams, _CARD_FUNCTIONS, room=28_000),
    # An old connector would read `text` as Markdown.
    Service("Teams", r"/IncomingWebhook/", _teams, _CARD_FUNCTIONS, room=0),
)
_OTHER = Service("", "", lambda text: {})


def service_at(url: str) -> Service:
    path, _, fragment = _parts(url)
    named = [each for each in _SERVICES if each.name.lower() == fragment.lower()]
    known = [each for each in named or _SERVICES if re.search(each.path, path)]
    return [*known, *named, _OTHER][0]


def address_of(url: str) -> str:
    """Where to post. No client sends a fragment."""
    path, query, _ = _parts(url)
    if service_at(url) is not _DISCORD:
        return url
    # Its address for Slack's messages has no guard against mentions, and without `wait` it answers
    # with success before it has stored anything.
    return f"{re.sub('/slack/?$', '', path)}?{query}{'&' * bool(query)}wait=true"


def _parts(url: str) -> tuple[str, str, str]:
    """Unlike `urlsplit`, this refuses nothing: its errors would show the URL."""
    rest, _, fragment = url.partition("#")
    path, _, query = rest.partition("?")
    return path, query, fragment
