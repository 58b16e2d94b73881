"""What is taken for a credential, and what only speaks of one."""

import pytest

from ckptflow.scan.secrets import holds_a_secret

FAKE = "a1" * 20


@pytest.mark.parametrize(
    "text",
    [
        f"export HF_TOKEN=hf_{FAKE}",
        f"NEPTUNE_API_TOKEN={FAKE}",
        f"key: sk-proj-{FAKE}",
        f"secret_key = {FAKE}",
        f"aws_secret_access_key: {FAKE}",
        f'{{"client_secret": "{FAKE}"}}',
        f"AccountKey={FAKE}==",
        f"wandb login --relogin {FAKE}",
        "url: postgres://me:hunter2@db/x",
        "password: hunter2!x",
        'password = "opensesame"',
    ],
)
def test_a_credential_is_found(text):
    assert holds_a_secret(b"a: 1\n" * 20_000 + text.encode())


@pytest.mark.parametrize(
    "text",
    [
        '{"pad_token": "<|reserved_special_token_250|>", "eos_token": "endoftextendoftext"}',
        '{"hub_token": "<HUB_TOKEN>", "api_key": null, "password": ""}',
        '{"password": 123456, "token": 7}',
        "api_key = os.environ['KEY']\npassword = password_from_vault2()",
        "token = gpt2_tokenizer_instance.encode(text)",
        "url: postgres://me:${PASSWORD}@db/x\nhub: https://example.org:8080/a@b",
        "name: task-adaptive-pretraining-of-a-model-with-12-layers-and-more",
    ],
)
def test_settings_and_code_are_none(text):
    assert not holds_a_secret(text.encode())
