"""Which files may hold a credential, by their names and their text."""

import re

from ckptflow.formats.common.damage import MIB
from ckptflow.formats.common.names import word_set, words_of
from ckptflow.formats.common.roles import role_of
from ckptflow.text import decode_text

_BINARY_BYTES = 65536  # pickled arguments lie within these, and arrays behind them
_FOLDERS = word_set(".ssh .aws .gnupg .kube .docker")
_WORDS = word_set(
    "secret secrets credential credentials creds password passwords passwd apikey kubeconfig "
    "cookies"
)
_TOOLS_NAME = (
    r"(?i)\.env.*|.*\.env|.*\.(?:pem|p12|pfx|jks|keystore|ppk|kdbx|gpg|tfvars|tfstate)"
    r"|id_(?:rsa|dsa|ecdsa|ed25519).*|[._]netrc"
    r"|.*service[-_]?account.*\.json|kaggle\.json|rclone\.conf|ckptflow\.toml"
    r"|\.(?:s3cfg|boto|pypirc|npmrc|pgpass)"
)
_NAME = (
    rf"{_TOOLS_NAME}|.*service[-_]?account.*|.*\.key"
    r"|(?:.*[-_.])?(?:token|keys?)(?:\.(?:txt|json|ya?ml))?"
)
# Whose secret it is. With one of these, `key` is no tensor's and no seed.
_ISSUERS = word_set(
    "api access auth private client ssh deploy hf hub huggingface wandb aws gcp azure github git "
    "openai slack db admin my"
)
_FORMS = word_set("txt json yaml yml toml ini cfg conf local prod")
# Each starts with plain text, which is found many times faster than a choice of words.
_ISSUED = (
    rb"-----BEGIN [A-Z ]*PRIVATE KEY",
    rb"A(?<![A-Za-z0-9]A)[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])",
    rb"hf_(?<!\whf_)[A-Za-z0-9]{34}",
    rb"gh(?<!\wgh)[pousr]_[A-Za-z0-9]{36}",
    rb"github_pat_\w{40}",
    rb"glpat-[\w-]{20}",
    rb"sk-(?<![\w-]sk-)(?=[\w-]{0,80}\d)[\w-]{40}",
    rb"AIza[\w-]{35}",
    rb"xox[abp]-\d+-[\w-]{16}",
    rb"hooks\.slack\.com/services/\w+/\w+/\w{16}",
)
_IS = rb"""["']?[ \t]{0,20}[:=][ \t]{0,20}"""
# A digit or quotes tell a value from the code that fetches one. A number alone is a token's id.
_LONG_VALUE = rb"""(?:["']?(?=[\w/+.-]{0,60}\d)(?=[\d/.-]{0,60}[a-z])[\w/+=.-]{16,}+(?![(\[]))"""
_ANY_VALUE = (
    rb"""(?:["'][^\s"'$<{*]{6,200}["']|(?=\S{0,60}\d)(?!\d+\b)[^\s"'$<{(\[]{6,}+(?![(\[]))"""
)
_ASSIGNED = (
    *(
        word + _IS + _LONG_VALUE
        for word in (
            *(rb"api[-_]?key", rb"access_?key", rb"accountkey", rb"private_key", rb"wandb_key"),
            *(rb"secret(?:_?key)?", rb"token(?<![a-z]token)"),
        )
    ),
    rb"api[-_]?key" + _IS + rb"""["'][\w/+-]{16}""",
    rb"passw(?:or)?d" + _IS + rb"""(?!["']?label_\d)""" + _ANY_VALUE,
    rb"webhook(?:_?url)?" + _IS + rb"""["']?https?://[^\s/$<{]+/[^\s$<{]{8}""",
    rb"://[^\s/:@]{0,64}:[^\s/@$<{*]{3,200}@",  # a password in an address
    rb"bearer [\w.-]{30}",
    rb"wandb login[ \w-]{0,20} [0-9a-f]{40}",
)


def is_secret_name(name: str) -> bool:
    is_named = name in _FOLDERS or re.fullmatch(_NAME, name) or words_of(name) & _WORDS
    return bool(is_named) and role_of(name) != "tokenizer"


def is_only_a_secret_name(name: str) -> bool:
    """Unlike `key.json`, `eos_token.txt` and `secret_encoder.py`, it can mean nothing else."""
    words = words_of(name) - _FORMS
    says_so = is_secret_name(name) and words <= _WORDS | _ISSUERS | {"token", "key", "keys"}
    return bool(re.fullmatch(_TOOLS_NAME, name) or (says_so and words - {"key", "keys"}))


def holds_a_random_string(text: str) -> bool:
    """One that no person would have made up as a name."""
    if re.search(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
        return True
    runs = re.findall(r"[A-Za-z0-9]{16,}", text)
    return any(len(re.findall(r"[A-Za-z]\d|[A-Z][a-z][A-Z]", run)) > 2 for run in runs)


def bytes_to_search(name: str, most: int = MIB) -> int:
    """A vocabulary is long, and holds every word."""
    return 0 if role_of(name) == "tokenizer" and "config" not in name else most


def _secret_part(url: str) -> bytes:
    """A script may put the address together, so a path that is long enough counts alone."""
    rest = url.partition("://")[2].rstrip("/")
    path = rest.partition("/")[2]
    is_telling = len(path) >= 16 and any(map(str.isdigit, path))
    return (path if is_telling else rest).encode(errors="surrogateescape")


def holds_a_secret(head: bytes, webhook: str | None = None, *, by_keys: bool = True) -> bool:
    """Without `by_keys`, a value under a key such as `password` does not count."""
    is_wide = b"\0" in head[:_BINARY_BYTES]  # it may be UTF-16
    forms = {head, decode_text(head, "replace").encode()} if is_wide else {head}
    return any(_holds_one(each, webhook, by_keys) for each in forms)


def _holds_one(head: bytes, webhook: str | None, by_keys: bool) -> bool:
    if webhook and _secret_part(webhook) in head.replace(b"\\/", b"/"):  # JSON may escape slashes
        return True
    # The bytes of an array may look like an assignment by chance, but not like an issued token.
    lower = (head[:_BINARY_BYTES] if b"\0" in head[:_BINARY_BYTES] else head).lower()
    return any(re.search(each, head) for each in _ISSUED) or (
        by_keys and any(re.search(each, lower) for each in _ASSIGNED)
    )
