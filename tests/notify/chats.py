"""Stand-ins for chat services. Each keeps what a person would see, and refuses what its docs do."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

CARD = "application/vnd.microsoft.card.adaptive"
MARKUP = "[markup]"  # stands for whatever would not show as it was written


def slack(body, size):
    if any(not {"text", "fallback", "blocks"} & set(each) for each in body.get("attachments", ())):
        return 400, "invalid_attachments", None
    if not body.get("text"):
        return 400, "no_text", None
    text = body["text"][:40_000]
    if "blocks" in body:
        [part] = (block["text"] for block in body["blocks"] if block["type"] == "section")
        if not 0 < len(text := part["text"]) <= 3000:
            return 400, "invalid_blocks", None
    if "blocks" not in body or (part["type"], part.get("emoji")) != ("plain_text", False):
        text = re.sub(r"https?://\S+|:\w+:", MARKUP, text)
    text = MARKUP if "<" in body["text"] + text else text
    return 200, "ok", text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def discord(body, size):
    if any("id" not in each for each in body.get("attachments", ())):
        return 400, '{"attachments": ["0"]}', None
    if not 0 < len(content := body.get("content", "")) <= 2000:
        return 400, '{"code": 50006}', None
    code = re.fullmatch(r"```\n((?:(?!```).)*)\n```", content, re.S)
    return 204, "", code[1] if code and body.get("allowed_mentions") == {"parse": []} else MARKUP


def card_of(body):
    cards = [each["content"] for each in body.get("attachments", ()) if each["contentType"] == CARD]
    if body.get("type") != "message" or not cards:
        return None
    [card] = cards
    assert (card["type"], card["version"]) == ("AdaptiveCard", "1.2")
    runs = [run for block in card["body"] for run in block.get("inlines", [{"text": MARKUP}])]
    return re.sub(r"\{\{(DATE|TIME)\(.*?\)\}\}", MARKUP, "".join(run["text"] for run in runs))


def workflow(body, size):
    """It answers before it runs."""
    return 202, "", card_of(body) if size <= 28 * 1024 else None


def connector(body, size):
    if size > 28 * 1024:
        return 200, connector_error(413), None
    return 200, "1", MARKUP if "text" in body else card_of(body)


def connector_error(status):
    return f"Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error {status}"  # noqa: E501


CHATS = {
    "slack": (slack, "/services/T0A1/B0B2/secret"),
    "discord": (discord, "/api/webhooks/417429632418316298/secret-_1"),
    "workflow": (
        workflow,
        "/powerautomate/automations/direct/workflows/6e8f/triggers/manual/paths/invoke"
        "?api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sig=secret",
    ),
    "connector": (connector, "/webhookb2/1a@2b/IncomingWebhook/secret/3c"),
}


class Chat(ThreadingHTTPServer):
    def __init__(self, kind, path=None):
        judge, usual = CHATS[kind]
        self.shown, self.bodies, self.paths = [], [], []
        self.refusals = []  # the status, text and Retry-After of the next answers
        chat = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["Content-Length"]))
                assert self.headers["Content-Type"] == "application/json"
                chat.paths.append(self.path)
                if chat.refusals:
                    status, text, pause = chat.refusals.pop(0)
                else:
                    chat.bodies.append(body := json.loads(data))
                    (status, text, shown), pause = judge(body, len(data)), None
                    if urlsplit(self.path).path.endswith("/slack"):
                        shown = MARKUP
                    chat.shown += [shown.replace("\N{ZERO WIDTH SPACE}", "")] if shown else []
                self.send_response(status)
                if pause:
                    self.send_header("Retry-After", pause)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *arguments):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{path or usual}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
