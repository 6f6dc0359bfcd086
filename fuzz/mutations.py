"""Swaps one value of a pickle or of JSON for another. Random bytes seldom get past the syntax."""

import io
import pickletools
import random
import re
from contextlib import suppress

import atheris

_PICKLED = [*map(str.encode, "N)]}"), b"\x88", b"\x8f", b"I-1\n", b"Fnan\n", b"F1.5\n", b"Va\n", b"C\1a"]
_PICKLED += [b"I%d\n" % number for number in (0, 1, 2, 3, 2**31, 2**62, 2**64)] + [
    b"K\1\x85",
    b"]Na",
    b"}NNs",
]
_JSON = (
    b'null true -1 0 1 3 1.5 1e999 4611686018427387904 "" "0" "-1" "\\ud800" [] {} [0] [[]] {"a":0}'.split()
)
_JSON_VALUE = re.compile(rb'"(?:[^"\\]|\\.){0,99}"|\d+|null|\[[^\[\]]{0,99}\]|\{[^{}]{0,199}\}')


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    if rng.random() < 0.4 and (ends := _ends_of_pickled_values(data, rng)):
        # Pop the value that is complete here, and push another or one from the memo.
        end, new = rng.choice(ends), rng.choice([rng.choice(_PICKLED), b"h%c" % rng.randrange(40)])
        return (data[:end] + b"0" + new + data[end:])[:max_size]
    if rng.random() < 0.4 and b'":' in data and (values := list(_JSON_VALUE.finditer(data))):
        old, other = rng.choices(values, k=2)
        return (data[: old.start()] + rng.choice([rng.choice(_JSON), other[0]]) + data[old.end() :])[
            :max_size
        ]
    return atheris.Mutate(data, max_size)


def _ends_of_pickled_values(data, rng):
    stream = io.BytesIO(data)
    stream.seek(rng.choice([found.start() for found in re.finditer(rb"\x80[\2-\5]", data)] or [0]))
    ends = []
    with suppress(MemoryError, OverflowError, ValueError):
        for opcode, _, _ in pickletools.genops(stream):
            if len(opcode.stack_after) == 1 and opcode.name != "MARK":
                ends.append(stream.tell())
    return ends
