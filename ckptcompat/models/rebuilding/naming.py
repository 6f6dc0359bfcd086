"""What each name in one file stands for: one of torch's classes, one of the caller's, or nothing."""

import sys
from collections.abc import Collection
from contextlib import suppress

from ckptcompat.core.errors import UsageError
from ckptcompat.formats.pickles.builders.configs import is_omegaconf
from ckptcompat.models import layers
from ckptcompat.models.rebuilding import known
from ckptcompat.models.rebuilding.stand_ins import Absent
from ckptcompat.models.rebuilding.trust import Trusted

NO_FUNCTIONS = "No function comes from a file: put your own in its place."
_OMEGACONF_CONTAINERS = "omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"


class Names:
    """`in_file` are all the names in the file. `option` is how the user trusts a class, for messages."""

    def __init__(self, trusted: Trusted, in_file: Collection[str], option: str) -> None:
        self._trusted, self._in_file, self._option = trusted, in_file, option
        self._classes: dict[str, type | None] = {}
        self.contested: set[str] = set()
        # The ids of the caller's classes that the file has named.
        self.callers: set[int] = set()

    def class_of(self, name: str) -> type | None:
        if name not in self._classes:
            self._classes[name] = _listed_class(name) or self._callers_class(name)
        return self._classes[name]

    def absent(self, name: str) -> Absent:
        """What a stand-in for this name tells the user."""
        if refusal := layers.refusal(name):
            return Absent(name, f"{refusal.cause}. {refusal.next_step}")
        if name in self.contested:
            advice = f"The file has two classes of that name. Give {self._option} the full name of each."
            return Absent(name, advice)
        if name.rpartition(".")[2].lstrip("_")[:1].islower():
            return Absent(name, f"{NO_FUNCTIONS} If it is a class, pass it with {self._option}.")
        return Absent(name, f"If you trust its code, pass the class with {self._option}.")

    def _callers_class(self, name: str) -> type | None:
        if (cls := self._trusted(name) or self._part_of_config(name)) is None:
            return None
        if name != f"{cls.__module__}.{cls.__qualname__}" and self._has_rival(name, cls):
            self.contested.add(name)
            return None
        self.callers.add(id(cls))
        return cls

    def _part_of_config(self, name: str) -> type | None:
        """A trusted OmegaConf container brings the classes of its nodes, without which it cannot work."""
        if not (is_omegaconf(name) and any(map(self._trusted, _OMEGACONF_CONTAINERS))):
            return None
        module, _, bare = name.rpartition(".")
        found = getattr(sys.modules.get(module), "__dict__", {}).get(bare)
        return found if isinstance(found, type) else None

    def _has_rival(self, name: str, cls: type) -> bool:
        """Whether the bare name alone leads to the class, from another of the file's names as well."""
        bare = f".{name.rpartition('.')[2]}"
        others = (x for x in self._in_file if x != name and x.endswith(bare) and not _listed_class(x))
        with suppress(UsageError):  # The bare name is ambiguous, so it was not what led there.
            return any(self._trusted(x) is cls for x in others) and self._trusted(f"elsewhere{bare}") is cls
        return False


class ScriptNames(Names):
    """For TorchScript, whose modules are nothing without the code in the archive."""

    def class_of(self, name: str) -> None:
        return None

    def absent(self, name: str) -> Absent:
        return Absent("a TorchScript module", "If you trust the file, run it with torch.jit.load.")


def _listed_class(name: str) -> type | None:
    return layers.layer_class(name) or known.training_class(name) or known.PLAIN_CLASSES.get(name)
