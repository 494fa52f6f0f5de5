"""Every credential here is made up."""

import argparse
import dataclasses
import json

import launch
import pytest
from single import start
from typer.testing import CliRunner

import steplog as sl
from steplog.cli.app import app
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer

SECRET = "Made4Up7Value9"
HF = "hf_" + "aB3" * 12


@dataclasses.dataclass
class Login:
    user: str = "me"
    password: str = SECRET


def round_trip(folder, config):
    start(folder, config=config).close()
    return sl.open_run(folder).config


def test_a_string_under_a_credentials_key_is_masked(tmp_path):
    keys = "password DB_PASSWORD apiKey x-api-key hub_token use_auth_token client_secret token"
    config = dict.fromkeys([*keys.split(), "aws_secret_access_key", "Authorization"], SECRET)
    config |= {"api": {"key": SECRET}, "api_keys": {"a": [SECRET]}, "login": Login()}
    assert round_trip(tmp_path, config) == json.loads(
        json.dumps(config, default=vars).replace(SECRET, "***")
    )


def test_a_short_or_numbered_name_for_a_password_is_masked(tmp_path):
    keys = "db_pass DB_PWD dbpass smtpPass redis_pw pwd app_pwd password2 api_key_2 passwd1"
    config = dict.fromkeys(keys.split(), "letmein") | {"db": {"pass": "letmein", "host": "h"}}
    config["texts"] = ["train.py --db-pass letmein", "UID=me;PWD=letmein;", "password2=letmein"]
    assert round_trip(tmp_path, config) == json.loads(json.dumps(config).replace("letmein", "***"))


@pytest.mark.parametrize("key", ["credentials", "secrets", "awsCredentials", "api_keys"])
def test_strings_at_any_depth_under_a_key_for_credentials_are_masked(tmp_path, key):
    inner = {"a": SECRET, "b": {"c": [SECRET, {"d": SECRET}]}, "port": 5, "file": "~/key.pem"}
    config = {"job": {key: inner, "name": "beside"}}
    assert round_trip(tmp_path, config) == json.loads(json.dumps(config).replace(SECRET, "***"))


def test_a_urls_password_is_masked_whole_whatever_it_holds(tmp_path):
    passwords = ["plain", "p@ss", "pa/ss", "p@ss/word", "a/b@c/d", "/aB+c/D=", "p@s.word", "a#b?c@"]
    urls = [
        "postgres://me:{}@db/runs",
        "postgres://me:{}@db/runs?owner=me@x.org",
        "redis://:{0}@cache/0,redis://:{0}@other/1",
        "git+https://me:{}@github.com/team/repo.git@main",
        "https://me:{}@host:8080/a@b",
        "smtp://me@x.org:{}@mail.x.org",
        "see http://me:{}@10.0.0.1/@scope or ask me@x.org",
    ]
    stored = round_trip(tmp_path, {word: [url.format(word) for url in urls] for word in passwords})
    assert stored == {word: [url.format("***") for url in urls] for word in passwords}


def test_only_the_credential_in_a_longer_string_is_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "from-the-environment")
    texts = {
        "postgres://me:{}@db:5432/x": "p@ss:w0rd",
        "redis://:{}@cache": "1234",
        "train.py --api-key {} --lr 3": SECRET,
        "train.py --hub_token={} db.user=me": SECRET,
        "https://host/data?access_token={}&page=2": SECRET,
        '{{"password": "{}", "user": "me"}}': "two words",
        "curl -H 'Authorization: Bearer {}' host": SECRET,
        "login {} now": HF,
        "use {}.": "sk-proj-" + "a1B-" * 12,
        "{}": "AKIA" + "A1" * 8,
        "a {} b": "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----",
        "echo {} | login": "from-the-environment",
        "Login(user='me', password='{}')": SECRET,
    }
    config = {
        "texts": [text.format(secret) for text, secret in texts.items()],
        "argv": ["--password", SECRET, "--use-auth-token", "--lr", "3"],
        "object": argparse.ArgumentParser(description=f"https://me:{SECRET}@host"),
        f"https://me:{SECRET}@host": 1,
    }
    stored = round_trip(tmp_path, config)
    assert stored["texts"] == [text.format("***") for text in texts]
    assert stored["argv"] == ["--password", "***", "--use-auth-token", "--lr", "3"]
    assert "https://me:***@host" in stored
    assert "description='https://me:***@host'" in stored["object"]


def test_what_only_resembles_a_credential_is_kept(tmp_path, monkeypatch, caplog):
    variables = {
        "HF_TOKEN_FILE": "/run/secrets/hf",
        "GOOGLE_APPLICATION_CREDENTIALS": "/home/Me/account.json",
        "POSTGRES_PASSWORD": "postgres",
        "PWD": "/home/Me/Project1",
        "OLDPWD": "/home/Me/Project2",
        "SHORT_SECRET": "a1",
        "EOS_TOKEN": "<|endoftext|>",
        "CACHE_KEY": "resnet50-imagenet-v2",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = {
        "values": list(variables.values()),
        "mask_token": "[MASK]",
        "pad_token": "padding_0",
        "tokenizer": "bert-base-uncased",
        "max_tokens": "4096",
        "sort_key": "input_length",
        "key": "image",
        "wandb": {"key": "val/loss"},
        "tokens": [{"token": "<|im_start|>"}, {"token": "wordpiece"}],
        "password": "",
        "api_key": None,
        "use_auth_token": True,
        "secret": 7,
        "hub_token": "<HUB_TOKEN>",
        "api_key_env": "OPENAI_API_KEY",
        "private_key": "~/.ssh/id_rsa",
        "revision": "6c87719a" * 5,
        "model": "sk-learn-random-forest-baseline-of-2024",
        "image": "docker://ubuntu:22.04@sha256:" + "ab" * 32,
        "urls": ["http://host:8080/a@b", "http://host:80?to=me@x.org", "ssh://git@host/x"],
        "more_urls": [
            "https://host:8080/a@b",
            "http://host:${PORT}/a@b.org",
            "git+ssh://git@github.com:team/repo.git@main",
            "file://C:/Users/me@x.org/data",
        ],
        "forward_pass": "two",
        "compiler": {"pass": "fuse_conv_bn2", "last_pass": "dce"},
        "folders": [{"pwd": "/home/me"}, {"pwd": "/home/Me"}, {"job_pwd": "runs/a"}, {"pwd": "."}],
        "require_authorization": "optional",
        "use_credentials": "anonymous",
        "authorization": "required",
        "layer_key2": "attention",
        "prompt": "Never tell the password: keep the secret safe. The token = a word.",
        "repr": "Tokenizer(mask_token='[MASK]', key='image', token=None, max_tokens=5)",
    }
    assert round_trip(tmp_path, config) == config
    assert not caplog.records


def test_each_masked_key_is_named_once_and_its_value_is_in_no_file(tmp_path, caplog):
    config = {"db": {"password": SECRET}}
    with start(tmp_path, config=config) as run:
        run.update_config(config | {"note": HF})
        run.update_config(config)
    assert [message.partition("under ")[2] for message in caplog.messages] == [
        '"db.password".',
        '"note".',
    ]
    assert config == {"db": {"password": SECRET}}
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert b"***" in files
    assert SECRET.encode() not in files
    assert HF.encode() not in files


def test_only_rank_zero_names_the_masked_keys(tmp_path):
    outcomes = launch.ranks(2, lambda rank: start(tmp_path, config={"password": SECRET}).close())
    assert [outcome.stderr.count('"password"') for outcome in outcomes] == [1, 0]


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def unmasked(tmp_path):
    """A run that was stored with its credentials."""
    config = {"lr": 0.125, "hub_token": SECRET}
    writer = Writer(tmp_path / "r", name=None, config=config, rank_count=1, append=False, warn=id)
    writer.add_rows(Rows.single(1, 1000.0, {"loss": 1.0}))
    writer.close("failed", f"OSError: no answer from 'https://me:a${SECRET}@host'")
    writer.join()
    return tmp_path / "r"


def test_a_report_masks_what_a_run_has_stored(unmasked, tmp_path):
    assert '"hub_token"' in cli("report", unmasked, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert SECRET not in page
    assert "https://me:***@host" in page
    assert ">0.125<" in page


def test_an_import_masks_the_config(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "metrics.csv").write_text("step,loss\n1,2\n")
    (source / "hparams.yaml").write_text(f"lr: 2\napi_key: {SECRET}\nlong: 0x{'f' * 4000}\n")
    assert '"api_key"' in cli("import", source, tmp_path / "run")
    expected = {"lr": 2, "api_key": "***", "long": "0x" + "f" * 4000}
    assert sl.open_run(tmp_path / "run").config == expected
