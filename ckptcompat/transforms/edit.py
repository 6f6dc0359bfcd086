"""The change that a rule's transforms build up at one place."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

from ckptcompat.core.model_spec import ExpectedEntry, Form, ModelSpec
from ckptcompat.core.tree import Tensor
from ckptcompat.transforms.lineage import NEW, Lineage
from ckptcompat.transforms.patterns import Bindings, Pattern

_Key = TypeVar("_Key", str, Pattern)


class DictView(NamedTuple):
    """A dict as a rule finds it."""

    entries: Mapping[str, Any]
    lineage: Callable[[str], Lineage]
    # Whether any key lies below this path.
    has_layer: Callable[[str], bool]
    metadata: Mapping[Any, Any]
    model: ModelSpec | None
    # The names of the entries that a layer holds itself.
    leaves: Callable[[str], Set[str]] = lambda _: frozenset()
    # For training state: the scheduler's fields or the group's options, the names of all that an optimizer
    # keeps for its parameters, and the dotted classes of the live object, its own first.
    fields: Set[Any] = frozenset()
    kept: Set[Any] = frozenset()
    live: tuple[str, ...] = ()


class Edit:
    """What a rule would do at one place in a dict. Nothing changes until the planner accepts it."""

    def __init__(self, view: DictView, bindings: Bindings) -> None:
        self.view, self.entries, self.model = view, view.entries, view.model
        self.bindings = bindings
        self.written: dict[str, Any] = {}
        # For each written key, the key whose place it takes; None if it is new.
        self.sources: dict[str, str | None] = {}
        self.lineages: dict[str, Lineage] = {}
        self.removed: dict[str, None] = {}
        # Keys whose removal loses nothing, since they were used up or can be made again.
        self.consumed: set[str] = set()
        # For each layer, new values for its entry in `_metadata`. None removes one.
        self.metadata_updates: dict[str, dict[str, Any]] = {}
        # torch would misread the result without those values, so `_metadata` is made if there is none.
        self.needs_metadata = False
        self.collisions: list[tuple[str, str]] = []
        # Why the contents alone do not prove that the rule applies.
        self.undecided_because = ""
        # Whether the live layer or object is of torch's class. None if there is none, or it does not tell.
        self.is_torchs: bool | None = None
        # What suggests that a class of the author's own wrote this. A live one of torch's outweighs it.
        self.foreign_because = ""
        self._assumptions: list[tuple[str, Callable[[], bool]]] = []
        # What is lost, if not a whole entry.
        self.loss = ""

    def key(self, key: str | Pattern) -> str:
        return key if isinstance(key, str) else key.fill(self.bindings)

    def expected(self, key: str | Pattern) -> ExpectedEntry | None:
        """The model's entry for a key, if there is a model and it has one."""
        return self.model.entries.get(self.key(key)) if self.model else None

    def model_has(self, form: Form, key: Pattern) -> bool:
        """Whether the model, if any, has torch's own `form` there, and no variant with another formula."""
        found = self.model.reparametrizations.get(self.key(key)) if self.model else None
        return self.model is None or (found is not None and found.form is form)

    def __contains__(self, key: str | Pattern) -> bool:
        key = self.key(key)
        return key in self.written or (key in self.entries and key not in self.removed)

    def get(self, key: str | Pattern) -> Any:
        key = self.key(key)
        return self.written.get(key, self.entries.get(key)) if key in self else None

    def put(self, key: str | Pattern, value: Any) -> None:
        key = self.key(key)
        self.lineages[key] = self._lineage(key) if key in self else NEW
        self.sources.setdefault(key, key if key in self else None)
        self.written[key] = value

    def remove(self, key: str | Pattern, *, is_consumed: bool = False) -> None:
        key = self.key(key)
        source = self.sources.pop(key, key)
        self.written.pop(key, None)
        self.lineages.pop(key, None)
        if key in self.entries:
            self.removed[key] = None
        if is_consumed and source:
            self.consumed.add(source)

    def move(self, old: str | Pattern, new: str | Pattern) -> None:
        old = self.key(old)
        value, source, lineage = self.get(old), self.sources.get(old, old), self._lineage(old)
        self.remove(old)
        self._write(self.key(new), value, source, lineage)

    def derive(
        self,
        inputs: Sequence[_Key],
        outputs: Mapping[_Key, Tensor],
        steps: Mapping[_Key, Callable[..., Tensor]] | None = None,
    ) -> None:
        """Replace tensors with others made from them. `steps` make an output's moments from the inputs'."""
        names = [self.key(pattern) for pattern in inputs]
        parents = [(self._lineage(name), self.get(name).shape) for name in names]
        source = self.sources.get(names[0], names[0])
        for name in names:
            self.remove(name, is_consumed=True)
        for pattern, value in outputs.items():
            lineage = Lineage.derived(parents, steps.get(pattern) if steps else None)
            self._write(self.key(pattern), value, source, lineage)

    def metadata_of(self, layer: str, name: str) -> Any:
        """A value of the layer's entry in `_metadata`."""
        entry = self.view.metadata.get(layer)
        saved = entry.get(name) if isinstance(entry, dict) else None
        return self.metadata_updates.get(layer, {}).get(name, saved)

    def set_metadata(self, layer: str, name: str, value: Any, *, is_needed: bool = False) -> None:
        self.metadata_updates.setdefault(layer, {})[name] = value
        self.needs_metadata |= is_needed

    def assume(self, reason: str, unless: Callable[[], bool] = lambda: False) -> None:
        """Grade the change as assumed. `unless` may read values, so it is only asked of one that is made."""
        self._assumptions.append((reason, unless))

    def assumed_because(self) -> str:
        return next((reason for reason, is_proved in self._assumptions if not is_proved()), "")

    @property
    def doubt(self) -> str:
        """Why it must not be made unasked."""
        return self.undecided_because or ("" if self.is_torchs else self.foreign_because)

    @property
    def given_up(self) -> list[str]:
        """The keys that are gone, and whose place no other takes."""
        return [key for key in self.removed if key not in self.sources.values()]

    @property
    def is_lossy(self) -> bool:
        return bool(self.loss) or not self.consumed.issuperset(self.given_up)

    @property
    def keys(self) -> list[str]:
        """The keys that it touches, by their old names where they have one."""
        return list(dict.fromkeys([*(source or key for key, source in self.sources.items()), *self.given_up]))

    def _lineage(self, key: str) -> Lineage:
        return self.lineages.get(key) or self.view.lineage(key)

    def _write(self, key: str, value: Any, source: str | None, lineage: Lineage) -> None:
        if key in self:
            self.collisions.append((source or key, key))
        self.written[key], self.sources[key], self.lineages[key] = value, source, lineage
