"""The verbs that rules are made of. They edit names and shapes; no tensor data moves here."""

from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.guards import ExpectNorm, ExpectOnly
from ckptcompat.transforms.verbs import Add, Drop, Rename, Reshape, SetVersion, ToCounter, ToList, Unwrap

VERBS: dict[str, type[Transform]] = {
    "rename": Rename,
    "reshape": Reshape,
    "add": Add,
    "drop": Drop,
    "set-version": SetVersion,
    "to-counter": ToCounter,
    "to-list": ToList,
    "unwrap": Unwrap,
    "expect-norm": ExpectNorm,
    "expect-only": ExpectOnly,
}
