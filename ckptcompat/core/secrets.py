"""Keeps the credentials that people save among their settings out of reports."""

import re
from collections.abc import Sequence
from typing import Any

from ckptcompat.core.tree import containers

HIDDEN = "<hidden>"

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_ALWAYS = re.compile(
    r"passw(or)?d|passphrase|(^|_)(pwd|secrets?|credentials?|authorization|cookies?)(_|$)|(secret|api|access)_?key"
)
# Only as text, since `max_token` may be a number.
_IF_TEXT = re.compile(
    r"(^|_)((auth|access|api|hf|hub)?token(_\d+|_value)?|(access|api|auth)_tokens|auth|webhook(_url)?)$"
    r"|(private|licen[cs]e|auth|wandb|comet|neptune|openai|aws|ssh|signing|encryption)_?key"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)(bos|eos|sos|eot|pad|unk|sep|cls|mask|blank|start|end|image)_token$")
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# As in a saved command line, or in the query of an address.
_ASSIGNED = re.compile(r"""(?<![\w-])(?=(--[\w.-]+[= ] *|[\w-]+["']?(?:=|: ) *["']?)([^\s&"',]{1,2000}))""")


def is_secret(name: str, value: Any) -> bool:
    if isinstance(value, bool | None) or value == "":
        return False
    words = re.sub(r"\W+", "_", _WORD_START.sub("_", name)).lower().strip("_")
    if _ALWAYS.search(words):
        return True
    is_text = isinstance(value, str | bytes | list | tuple)
    return is_text and bool(_IF_TEXT.search(words)) and not _OF_A_TOKENIZER.search(words)


def holds_secret(root: Any) -> bool:
    return any(
        any(is_secret(str(name), value) for name, value in node.items())
        if isinstance(node, dict)
        else HIDDEN in masked_arguments(node)
        for _, node in containers(root)
    )


def masked(text: str) -> str:
    """The text without the credentials in its addresses and options."""
    pieces, done = list[str](), 0
    for found in _ASSIGNED.finditer(text):
        if found.start(2) >= done and is_secret(found[1], found[2]):
            pieces += text[done : found.start(2)], HIDDEN
            done = found.end(2)
    return _IN_ADDRESS.sub(HIDDEN, "".join((*pieces, text[done:])))


def masked_arguments(words: Sequence[Any]) -> list[Any]:
    """A list such as `sys.argv`, without the values of its secret options."""
    flags = (word if isinstance(word, str) and word[:1] == "-" and "=" not in word else "" for word in words)
    return [
        HIDDEN if is_secret(flag, word) else word for flag, word in zip(("", *flags), words, strict=False)
    ]
