"""Masks the credentials in a config. docs/config.md states the rules.

Masking cannot be undone, and people rebuild models from a config. So only strings are masked, and
of a longer string only the credential. Every search takes time in proportion to the text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MASK = "***"
_MOST_KEYS_SAID = 20

#: The last word of any credential's name. This rules out nearly all names at little cost.
_LAST_WORD = (
    r"(?:key|token|secret|pass(?:word|wd|phrase)?|pwd?|credential|authorization|sig|signature)s?"
    r"(?:[_-]?\d{1,3})?"
)
_MAY_NAME = re.compile(rf"{_LAST_WORD}\Z", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SERVICES = (
    "anthropic|aws|azure|comet|databricks|discord|gh|github|gitlab|hf|hugging ?face|kaggle|"
    "neptune|open ?ai|pypi|slack|telegram|vault|wandb"
)
#: What has a login. After any other word, "pass" is a pass over something.
_LOGINS = (
    "admin|auth|database|db|docker|e?mail|imap|ldap|login|mongo(?:db)?|mqtt|my ?sql|pg|"
    f"postgres(?:ql)?|rabbit ?mq|redis|registry|root|s?ftp|smtp|sql|ssh|user|{_SERVICES}"
)
#: These are matched against a name's words, in lower case and joined by spaces.
_CREDENTIAL = re.compile(
    r"(?:passwords?|passwd|passphrase|api ?keys?|\b(?:"
    rf"secrets?|credentials?|authorization|(?:amz|goog) signature|(?:{_LOGINS}) ?(?:pass|pwd?)|"
    rf"(?:access|account|auth|encryption|license|private|secret|subscription|{_SERVICES}) ?key|"
    r"(?:access|api|auth|bearer|bot|hub|mlflow|oauth|private|refresh|secret|security|session|"
    rf"tracking|{_SERVICES}) ?token"
    r"))\Z"
)
_HOLDS_CREDENTIALS = re.compile(r"(?:passwords|api ?keys|\bcredentials?|\bsecrets)\Z")
_SWITCH = re.compile(r"(?:allow|disable|enable|has|is|needs?|requires?|skip|use|verify) ")

#: What stands where a credential could: a switch, a reference to one, or a special token.
_PLACEHOLDER = re.compile(
    r"true|false|none|null|yes|no|on|off|auto|always|never|optional|required|(?:en|dis)abled|"
    r"\s*|\*|\?\?\?|\$\{.*\}|\$(?-i:[A-Z_]+)|<.*>|\[[\w ]*\]|\{\w*\}",
    re.IGNORECASE,
)
#: A random key may start with a slash too, but it has capitals and no dot.
_PATH = re.compile(r"(?:~|\.\.?|[A-Z]:)[/\\].*|/[^A-Z]*|/[^.]*\..*|\S*\.(?:json|pem|key|txt|ya?ml)")
_ORDINARY = re.compile(r".{,7}|[A-Z]?[a-z]{,12}|[\d.]{,15}")
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)[A-Za-z0-9]{16}")

_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org)_[A-Za-z0-9]{30,}                     # Hugging Face
      | sk-(?:(?:ant|proj|svcacct|admin|or)-[\w-]{32,}|[A-Za-z0-9]{20,})  # OpenAI, Anthropic
      | gh[oprsu]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}
      | wandb_v1_\w{30,} | dapi[0-9a-f]{32} | pypi-AgE[\w-]{30,}
      | xox[abprs]-\d[\w-]{10,} | (?<=hooks\.slack\.com/services/)[\w/]{20,}
      | A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9]) | AIza[\w-]{35}  # AWS, Google
      | (?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*          # JSON Web Token
      | (?<=Bearer\ )(?=[A-Za-z]*[\d_])[\w.~+/=-]{12,}
      | -----BEGIN\ [A-Z ]{,20}PRIVATE\ KEY-----(?s:.*?)(?:-----END\ [A-Z ]{,32}-----|\Z)
    )""",
    re.VERBOSE | re.ASCII,
)
#: A user, a colon, and what may hold a password: not a drive, a port, a query or an image's digest.
_URL = re.compile(
    r"""://(?![A-Za-z]:[/\\]) ([^/:\s"'\[]*) : (?!\d+[/?#,;]|(?:\$?\{\w*\}|\$[A-Z_]+|<\w+>|port)/)
        ((?:(?!://|@sha256:|/[^/?\s]*\?\w+=)[^\s"])*)""",
    re.VERBOSE,
)
_AT_HOST = re.compile(
    r"""@(?=[\w.-]*(?:\.[a-z]{2,}\b|:\d)|(?:\d+\.){3}\d|localhost\b|\[)[^/@]*(?![^/])"""
)

#: In a text: `--name value`, `name=value`, `name='value'`, `"name": "value"`.
_NAMING = re.compile(rf"""({_LAST_WORD})(?:\\?["'])?( ?[=:] ?| +)""", re.IGNORECASE)
_NAME = re.compile(r"[\w.-]*\Z")
_LONGEST_NAME = 64
_VALUE = re.compile(
    r"""b?'((?:[^'\\]|\\.)*)'|b?"((?:[^"\\]|\\.)*)"|\\"([^"\\]*)\\"|"""
    r"""(?:Bearer |Basic )?((?:\$\{[^\s}]{,200}\}|[^\s,;&)'"])+)"""
)

#: In a file: `name: value`, `name = value`, `name: str = "value"`, `x["name"] = "value"`.
_SETTING = re.compile(
    r"""\s*(?:[-#/;]{1,3} ?|export |ENV )?(?:[\w.]+\[["'])?([\w.-]+)(?:["']\])?"""
    r"""(?:\s*:[\w .|\[\]]+=|\s*[:=])\s*("[^"]*"|'[^']*'|[^\s"'#]+(?=\s+#|\s*\Z))"""
)
#: Each way has two groups: a name and its value.
_ARGUMENT = re.compile(
    r"""(login\(key|\bkey)\s*=\s*["']([^"']+)                  # login(key="value")
      | ["']([A-Z_\d]+)["'],\s*(?:default\s*=\s*)?["']([^"']+)  # getenv("NAME", "value")
      | ["'](--[\w-]+)["'],[^()]{,200}?\bdefault\s*=\s*["']([^"']+)  # an option's default
      | (login)\ (\w+)                                         # wandb login value
    """,
    re.VERBOSE,
)
#: What stands for a credential in code: a call, an item, an attribute or an argument.
_CODE = re.compile(
    rf"[a-z_.]+[(\[].*|[a-z_.]+\.\w*(?i:{_LAST_WORD}),?|[a-z_]+,|(?:str|None),?|[(\[{{|>]-?"
)
_KEY_LINE = re.compile(r"\s*(?=\S)(?=.*[a-z])(?=.*[A-Z])([A-Za-z0-9+/]{60,}={,2})\s*")


def mask_config(config: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return a masked copy of JSON-like data, and the dotted keys under which it differs."""
    masker = _Masker()
    return masker.data(config, ()), list(masker.keys)


def mask_text(text: str) -> str:
    """Return a text, such as a traceback, without the credentials in it."""
    return _Masker().text(text)


def mask_source(lines: Iterable[str]) -> Iterator[str]:
    """Mask lines of code or settings, each by itself, so that they stay as many."""
    masker, in_key = _Masker(), False
    for line in lines:
        is_key_line = in_key and line.strip() and " " not in line.strip()
        begins = "PRIVATE KEY-----" in line and "-----END " not in line
        in_key = begins or bool(in_key and (is_key_line or ":" in line or not line.strip()))
        yield MASK if is_key_line else masker.text(line, is_source=True)


def describe_masking(keys: Sequence[str]) -> str:
    """Say which keys were masked."""
    listed = ", ".join(f'"{key:.200}"' for key in keys[:_MOST_KEYS_SAID])
    if len(keys) > _MOST_KEYS_SAID:
        listed += f" and {len(keys) - _MOST_KEYS_SAID:,} more"
    return f"What looks like a credential is masked as {MASK} in the config, under {listed}."


class _Masker:
    def __init__(self) -> None:
        self.keys: dict[str, None] = {}
        found = {value for name, value in os.environ.items() if _is_secret_variable(name, value)}
        self._from_environment = sorted(found, key=len, reverse=True)

    def data(self, value: Any, path: tuple[str, ...], flag: str = "", holder: str = "") -> Any:
        """`flag` is the option that stands before `value` in a list of arguments.

        `holder` is a key on the `path`, such as "secrets", under which all is a credential.
        """
        if isinstance(value, dict):
            if path and _HOLDS_CREDENTIALS.search(_words(path[-1])):
                holder = path[-1]
            copy: dict[str, Any] = {}
            for key, item in value.items():
                if (shown := self.text(key)) != key:
                    while shown in copy or shown in value:
                        shown += "_"
                    self.keys[".".join((*path, shown))] = None
                copy[shown] = self.data(item, (*path, shown), holder=holder)
            return copy
        if isinstance(value, list):
            pairs = zip(value, [None, *value], strict=False)
            return [self.data(item, path, _as_flag(last, item), holder) for item, last in pairs]
        if not isinstance(value, str):
            return value
        whole = _is_secret_at(path, value) or _is_secret(flag, value) or _is_secret(holder, value)
        masked = MASK if whole else self.text(value)
        if masked != value:
            self.keys[".".join(path)] = None
        return masked

    def text(self, text: str, is_source: bool = False) -> str:
        if len(text) < 8:
            return text
        spans = [found.span() for found in _SHAPES.finditer(text)]
        spans += _url_passwords(text)
        spans += _named_values(text, is_source)
        spans += _source_values(text) if is_source else ()
        for secret in self._from_environment:
            if secret in text:
                spans += [found.span() for found in re.finditer(re.escape(secret), text)]
        parts, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])


def _as_flag(before: Any, item: Any) -> str:
    is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
    return before if is_flag and not (isinstance(item, str) and item.startswith("--")) else ""


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name[-_LONGEST_NAME:])).lower()


def _is_secret(name: str, value: str) -> bool:
    """Whether a setting of this name holds a credential, if it has this value."""
    if not _MAY_NAME.search(name[-_LONGEST_NAME:]) or _PLACEHOLDER.fullmatch(value):
        return False
    if _CREDENTIAL.search(words := _words(name)):
        is_mode = _SWITCH.match(words) and value.isalpha() and not _is_unusual(value)
        return not (is_mode or _PATH.fullmatch(value))
    if words.rpartition(" ")[2] == "pwd":  # A password, or the working folder.
        return not re.search(r"[/\\]|^[.~]+$", value)
    # Alone, "token" is a login as often as a piece of text, and "sig" signs an Azure URL.
    is_ambiguous = name.rpartition(".")[2].lstrip("-").lower() in ("token", "sig")
    return is_ambiguous and _is_unusual(value) and value.isascii() and " " not in value


def _is_secret_at(path: tuple[str, ...], value: str) -> bool:
    """The parent counts too, as in {"api": {"key": ...}} and {"db": {"pass": ...}}."""
    parent = path[-2][-_LONGEST_NAME:] if len(path) > 1 else ""
    if path[-1].lower() in ("pass", "pw"):
        return _is_secret(f"{parent}.{path[-1]}", value)
    if path[-1].lower() == "key" and (parent.lower() == "api" or _RANDOM.search(value)):
        return _is_secret(f"{parent}.key", value)
    return _is_secret(path[-1], value)


def _is_unusual(value: str) -> bool:
    return not any(usual.fullmatch(value) for usual in (_ORDINARY, _PATH, _PLACEHOLDER))


def _is_secret_variable(name: str, value: str) -> bool:
    """Its value is masked wherever it stands, so one such as "postgres" must not count."""
    if not _MAY_NAME.search(name) or not _is_unusual(value):
        return False
    by_looks = name.upper().endswith(("_TOKEN", "_KEY")) and _RANDOM.search(value)
    return bool(by_looks) or _is_secret(name, value)


def _url_passwords(text: str) -> Iterator[tuple[int, int]]:
    """A password may hold "@" and "/". It ends before a clear host, or else at the last "@"."""
    for url in _URL.finditer(text):
        user, rest = url.groups()
        if host := _AT_HOST.search(rest):
            end = host.start()
        else:  # The colon in git@host:team/repo@main starts a path.
            end = (rest.partition("/")[0] if "@" in user else rest).rfind("@")
        if end > 0 and not _PLACEHOLDER.fullmatch(rest[:end]):
            yield url.start(2), url.start(2) + end


def _named_values(text: str, is_source: bool) -> Iterator[tuple[int, int]]:
    """Find the values that a command line, a repr, JSON or a URL's query gives to credentials."""
    position = 0
    while naming := _NAMING.search(text, position):
        position, end = naming.end(), naming.end(1)
        name = _NAME.findall(text[max(0, end - _LONGEST_NAME) : end])[0]
        words = _words(name)
        if not (_CREDENTIAL.search(words) or words.rpartition(" ")[2] in ("token", "sig", "pwd")):
            continue
        sign, is_quoted = naming[2], text.startswith(("'", '"', '\\"'), position)
        if sign.isspace():
            is_given = name.startswith("--") and not text.startswith("--", position)
        else:  # In prose, a colon or a spaced "=" is followed by ordinary words.
            is_given = sign == "=" or is_quoted or words.endswith(("authorization", "api key"))
        if is_given and (found := _VALUE.match(text, position)):
            group = found.lastindex or 0
            position = found.end()
            is_code = is_source and not is_quoted and _CODE.fullmatch(found[group])
            if not is_code and _is_secret(name, found[group]):
                yield found.span(group)


def _source_values(line: str) -> Iterator[tuple[int, int]]:
    """Find the credentials that are written as in a file, and not as in a message."""
    if found := _KEY_LINE.fullmatch(line):  # A diff may begin in the middle of a private key.
        yield found.span(1)
    if found := _SETTING.match(line):
        name, value = found.groups()
        quotes = int(value.startswith(("'", '"')))
        value = value[1:-1] if quotes else value
        if (quotes or not _CODE.fullmatch(value)) and _is_secret_in_source(name, value):
            yield found.start(2) + quotes, found.end(2) - quotes
    for found in _ARGUMENT.finditer(line):
        last = found.lastindex or 0
        if _is_secret_in_source(found[last - 1], found[last]):
            yield found.span(last)


def _is_secret_in_source(name: str, value: str) -> bool:
    name = name.replace("login(", "api_")
    if name.lower() in ("key", "login"):
        return bool(_RANDOM.search(value))
    return _is_secret(name, value) or _is_secret_variable(name, value)
