"""What the name of a key says: its words, its numbers, and the parts of a fused tensor."""

import re
from functools import lru_cache
from itertools import permutations

from ckptcompat.core.keys import join, layer_of, leaf_of

NUMBER = re.compile(r"(?<![0-9])([0-9]{1,18})(?![0-9])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def _by_first(*rows: str) -> dict[str, str]:
    return {word: row.split()[0] for row in rows for word in row.split()}


_LEAVES = _by_first(
    "weight w kernel gamma scale",
    "bias b beta",
    "running_mean moving_mean mean",
    "running_var moving_variance moving_var var variance",
)
_WORDS = _by_first(
    "q query wq queries",
    "k key wk keys",
    "v value wv values",
    "out o output wo",
    "attn attention att mha sa",
    "mlp ffn ff feedforward",
    "norm ln bn gn layernorm batchnorm groupnorm rmsnorm normalization",
    "linear fc dense lin",
    "conv convolution",
    "embed emb embedding embeddings",
    "token tok word tokens wte",
    "pos position positions positional wpe",
    "head classifier logits",
    "downsample shortcut skip",
    "dw depthwise dwconv",
    "pw pointwise pwconv",
)
# The norm after attention is the one before the MLP, and not the attention's own.
_PHRASES = {"post attn": "mlp", "feed forward": "mlp", "layer norm": "norm", "batch norm": "norm"}
_FUSED = {"in proj": "q k v", "c attn": "q k v"} | {
    start + "".join(order): " ".join(order)
    for start in ("", "w")
    for order in (*permutations("qkv"), *permutations("qkv", 2))
}
PARTS = frozenset({"q", "k", "v", "gate", "up"})
_NUMBERED_PARTS = re.compile(r"w(12|13|[123])")
_BARE = re.compile(
    r"(?:w|weight|kernel|b|bias)(?:_|(?=\d))(.+)|(.+)_(?:w|weight|kernel|b|bias)", re.IGNORECASE
)
_DECODER = re.compile(r"(?:^|\.)((?:up|dec)[a-z_]*)\.?([0-9]{1,18})", re.IGNORECASE)


@lru_cache(maxsize=4096)
def words(segment: str) -> tuple[str, ...]:
    """A segment's words, with one spelling for those that mean the same."""
    text = " ".join(_WORDS.get(word, word) for word in map(str.lower, _WORD.findall(segment)))
    for phrase, meaning in (_PHRASES | _FUSED).items():
        text = f" {text} ".replace(f" {phrase} ", f" {meaning} ")
    return tuple(text.split())


@lru_cache(maxsize=4096)
def abbreviations(segment: str) -> frozenset[str]:
    """How a segment, or a word of it, may be shortened: to its start, or to its consonants."""
    spelled = [word.lower() for word in _WORD.findall(segment)]
    texts = filter(None, (*spelled, "".join(spelled)))
    return frozenset(short for x in texts for short in (x[:3], x[0] + re.sub("[aeiou]", "", x[1:])))


def role(key: str) -> str | None:
    """What a tensor is to its layer, if its name is a usual one."""
    return _LEAVES.get(leaf_of(key))


def parts(key: str) -> tuple[str, ...]:
    """The projections that the end of a key names: one for `q_proj.weight`, three for `qkv.weight`."""
    named = (tuple(word for word in words(segment) if word in PARTS) for segment in key.split(".")[:-3:-1])
    return next(filter(None, named), ())


def numbered_parts(key: str) -> tuple[str, ...]:
    """The same for a gated MLP whose layers have numbers: one for `w1.weight`, two for `w12.weight`."""
    found = _NUMBERED_PARTS.fullmatch(leaf_of(layer_of(key)))
    return tuple(found[1]) if found else ()


def unit(key: str) -> str:
    """Its layer, or the one that bare parameters such as `W_in` and `b_in` stand for."""
    found = _BARE.fullmatch(leaf_of(key))
    return join(layer_of(key), found[1] or found[2]) if found else layer_of(key)


def decoder_stage(key: str) -> tuple[str, int] | None:
    """The name and number of the decoder's stage that it lies in, as `up.2` or `dec3`."""
    found = _DECODER.search(key)
    return (found[1], int(found[2])) if found else None


def template(key: str) -> str:
    return NUMBER.sub("#", key)


def numbers(key: str) -> tuple[int, ...]:
    return tuple(map(int, NUMBER.findall(key)))


def natural(key: str) -> list[str | int]:
    """Sorts layer 2 before layer 10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(NUMBER.split(key))]
