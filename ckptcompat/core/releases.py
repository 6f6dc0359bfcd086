"""PyTorch's releases, which form a straight line."""

import re

from packaging.version import InvalidVersion, Version

# Since 1.0 no patch release has changed what a checkpoint holds, so "1.4" stands for 1.4.x.
KNOWN = (
    *(f"0.1.{patch}" for patch in range(1, 13)),
    *("0.2.0", "0.3.0", "0.3.1", "0.4.0", "0.4.1"),
    *(f"1.{minor}" for minor in range(14)),
    *(f"2.{minor}" for minor in range(17)),
)
NEWEST = Version(KNOWN[-1])


def of_version(text: str) -> Version:
    """The release of a `torch.__version__`. A nightly build counts as the release that it leads to."""
    release = Version(text).release
    return Version(".".join(map(str, release if release[0] == 0 else release[:2])))


def resolve(text: str) -> Version | None:
    """The release that a user means, which for a series such as `2.x` is its newest. None if unknown."""
    spelled = str(text).strip().lower().removeprefix("v")
    if series := re.fullmatch(r"(\d+(?:\.\d+)?)\.[x*]", spelled):
        members = [name for name in KNOWN if f"{name}.".startswith(f"{series[1]}.")]
        if members:
            return Version(members[-1])
    elif "." in spelled and isinstance(text, str):  # As a float, 1.10 would be 1.1.
        try:
            release = of_version(spelled)
        except InvalidVersion:
            pass
        else:
            if release in map(Version, KNOWN):
                return release
    return None


def describe_range(earliest: str | None, latest: str | None) -> str:
    if earliest and latest:
        return earliest if earliest == latest else f"{earliest} to {latest}"
    return f"{earliest} or later" if earliest else f"{latest} or earlier" if latest else "any release"
