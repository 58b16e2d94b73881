"""Credentials stay out of the archive, wherever in a run they lie."""

import pickle

import pytest

from ckptflow.scan import discovery
from tests.hosts.support import Cluster, trainer_on_first_node
from tests.sources.buckets import Bucket
from tests.support import backdate, contents, names, safetensors, torch_file

WEBHOOK = "http://127.0.0.1:9/hooks/T0aB1cD2eF3gH4iJ5"
TOKEN = "hf_" + "a1" * 17
SECRETS = {
    ".env": b"A=1\n",
    "credentials.json": b"{}",
    "token": b"letmein\n",
    "deploy/id_rsa": b"abc\n",
    "client.p12": b"\x30\x82\x00\x01",
    "job.sh": f"curl {WEBHOOK}\n".encode(),
    "notify_config.json": f'{{"to": "{WEBHOOK}"}}'.replace("/", "\\/").encode(),
    "args.yaml": f"hub: {TOKEN}\n".encode(),
    ".docker/config.json": b'{"auths": {}}',
    "secrets/config.json": b'{"a": "b"}',
    "secrets.json": '{"a": "b"}'.encode("utf-16"),
    "launch.json": f'"{TOKEN}"'.encode("utf-16"),
    "train.log": f"1/2\b\b\0\n{TOKEN}".encode(),
    "train_state.sh": f"export HF_TOKEN={TOKEN}".encode(),
    "api_key.txt": b"opensesame",
    "vendor_key.txt": b"f3a9c1e07b2d48a6c5e1",
}
NEEDED = {
    "training_args.bin": torch_file({"hub_token": TOKEN}),
    "special_tokens_map.json": b'{"pad_token": "reserved0special0token1"}',
    "tokenizer.json": b'{"secret": 7, "password": "abcdefgh"}',
    "config.json": f'{{"token": "{TOKEN}"}}'.encode(),
    "key.pt": torch_file({}),
    "secret_model.safetensors": safetensors(b"abcd"),
    "secret.npy": b"\x93NUMPY\x01\x00",
    "key/0": b"abcdefgh",
    "rng.key": b"0 42\n",
    "keys.json": b'["layer.weight"]',
    "loader_state.json": b'{"next_token": "a1b2c3d4e5f6g7h8i9"}',
    "README.md": b"A model.\n",
    "key.json": b'{"key": [0, 42], "impl": "threefry2x32"}',
    "frozen_keys.txt": b"MultiHeadDotProductAttention_0/kernel\nConv2DTranspose3d.weight",
    "eos_token.txt": b"</s>",
    "secret_encoder.py": b"class Encoder: pass",
    "labels.json": b'{"password": "B-PASSWORD"}',
    "head.json": b'{"password": "LABEL_12"}',
}


@pytest.fixture(autouse=True)
def _webhook(monkeypatch):
    monkeypatch.setenv("CKPTFLOW_WEBHOOK", WEBHOOK)


def add(trainer, step, files):
    for name, data in files.items():
        trainer.path(step, name).parent.mkdir(exist_ok=True)
        trainer.path(step, name).write_bytes(data)
    backdate(trainer.path(step), trainer.clock)


def versions(archive):
    return archive.keys("/manifests/")


def test_they_are_left_out_and_listed_and_all_that_a_trainer_needs_stays(archive, trainer):
    own = set(contents(trainer.save(10).path(10)))
    add(trainer, 10, SECRETS | NEEDED)
    (trainer.folder / "submit.sh").write_text(f"ALERTS={WEBHOOK}\n")

    assert "checkpoint-10/.env" in archive("archive", trainer.folder).err
    trainer.path(10, ".env").write_text("A=2\n")
    archive.run(trainer.folder)

    assert len(versions(archive)) == 1
    archive("restore", "exp", "--copy", "--to", "back")
    assert set(contents("back")) == {f"checkpoint-10/{name}" for name in {*own, *NEEDED}}
    listed = archive("status", "exp", "--left-out").out
    for path in ["submit.sh", *(f"checkpoint-10/{name}" for name in SECRETS)]:
        assert f"{path} (may be a secret" in listed
    assert not any(b"T0aB1c" in archive.store.get(key) for key in archive.store.list(""))


def test_include_takes_one_that_it_spells_out(folder_archive, trainer):
    add(trainer.save(10), 10, SECRETS)

    folder_archive.run(trainer.folder, "--include", "args.yaml", "--include", "*.sh")

    taken = [name for name in SECRETS if folder_archive.keys(f"checkpoint-10/{name}")]
    assert taken == ["args.yaml"]


def test_prune_keeps_them_beside_the_saves(folder_archive, trainer):
    secrets = SECRETS | {"caf\udce9.env": b"B=2"}
    add(trainer.save(10), 10, secrets)
    folder_archive.run(trainer.save(20, 30).folder)

    folder_archive.prune(trainer.folder, "--keep-last", 1)

    kept = list(trainer.folder.glob(".ckptflow-secret-*"))
    assert trainer.steps == [20, 30]
    assert sorted(path.read_bytes() for path in kept) == sorted(secrets.values())
    assert {path.stat().st_mode & 0o077 for path in kept} == {0}
    assert folder_archive("status", "exp", "--left-out").out.count("may be a secret") == len(kept)
    folder_archive.run(trainer.folder)
    assert (len(versions(folder_archive)), folder_archive.open_findings()) == (3, [])


def test_prune_keeps_them_in_a_bucket_too(folder_archive, s3, trainer):
    add(trainer.save(10), 10, {".env": b"A=1\n"})
    bucket = Bucket(s3.location)
    folder_archive("archive", uri := bucket.upload(trainer.save(20, 30).folder, "secrets"))

    folder_archive.prune(uri, "--keep-last", 1)

    kept, *saves = bucket.tops("secrets")
    assert (bucket.get(f"secrets/{kept}"), saves) == (b"A=1\n", names(20, 30))
    assert folder_archive.keys(".env") == []


def test_a_save_that_was_archived_with_one_still_opens(folder_archive, trainer, monkeypatch):
    add(trainer.save(10), 10, {".env": b"A=1\n"})
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "without_secrets", lambda scan, options: scan)
        folder_archive.run(trainer.folder)
    folder_archive("restore", "exp", "--copy", "--to", "back")
    assert contents("back") == contents(trainer.folder)

    for _ in range(3):
        folder_archive.run(trainer.folder)

    assert (len(versions(folder_archive)), folder_archive.open_findings()) == (2, [])
    folder_archive("verify", "--deep")
    folder_archive.run(trainer.save(20, 30).folder)
    folder_archive.prune(trainer.folder, "--keep-last", 1)
    assert trainer.steps == [20, 30]


def test_hosts_leave_theirs_out(folder_archive):
    def layout(step, node, nodes, mark):
        own = {f"checkpoint-{step}/.env": f"RANK={node}".encode()}
        return trainer_on_first_node(step, node, nodes, mark) | own

    cluster = Cluster(folder_archive, layout)
    cluster.save(10)
    cluster.on_all("archive")

    assert (len(versions(folder_archive)), folder_archive.keys(".env")) == (1, [])


def test_a_token_is_found_anywhere_in_a_run_file(folder_archive, trainer):
    folder = trainer.save(1).folder
    (folder / "sweep.yaml").write_text("lr: 0.1\n" * 200_000 + f"hub: {TOKEN}\n")
    (folder / "args.pkl").write_bytes(pickle.dumps([bytes(100_000), TOKEN]))
    (folder / "launch.ps1").write_text(f"$env:HUB='{TOKEN}'", "utf-16")
    (folder / "notes.txt").write_text("plain")
    backdate(folder, trainer.clock)

    folder_archive("archive", folder)

    assert [key.rpartition("/")[2] for key in folder_archive.keys("/_files/")] == ["notes.txt"]
