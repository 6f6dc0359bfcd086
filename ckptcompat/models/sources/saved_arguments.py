"""Fills a constructor's required arguments from a checkpoint, and compares the others with it."""

import dataclasses
import difflib
import inspect
import itertools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import printable, summarize_keys
from ckptcompat.models.sources.plain_settings import Settings, Withheld, handed, withheld_in
from ckptcompat.models.sources.saved_settings import TABLE_NAME, Rank, Table

_NAMED = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
# The loaded model is the same whatever these were.
_IRRELEVANT = "pretrained", "weights", "progress", "device", "verbose", "name", "lr", "learning_rate", "seed"
_MOST_TRIES = 12


class Filled(NamedTuple):
    value: Any
    # None for the device, which is this run's.
    table: Table | None
    # The value is the table itself.
    is_table: bool = False


Filling = dict[str, Filled]


class Constructor:
    """A factory, the arguments that the user gave it, and the tables that the checkpoint has for it."""

    def __init__(
        self, function: Callable[..., Any], given: Mapping[str, Any], tables: list[Table], device: str
    ) -> None:
        self.given, self.tables, self.device = given, tables, device
        parameters = parameters_of(function)
        self.named = {p.name: p for p in parameters if p.kind in _NAMED}
        self.required = [name for name, p in self.named.items() if p.default is p.empty and name not in given]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._takes_any, self.is_lightning = takes_any, hasattr(function, "load_from_checkpoint")
        # A name that the factory does not take is meant for its set of settings.
        self._settings = {} if takes_any else {k: v for k, v in given.items() if k not in self.named}

    @property
    def lacking(self) -> list[str]:
        return [name for name in self.required if not self._choices(name)]

    def fillings(self) -> Iterator[Filling]:
        """The ways to fill what is required, the likeliest first. Only a set of settings has several."""
        rest = dict(self._hyperparameters())
        ways = itertools.product(*map(self._choices, self.required))
        fillings = (rest | dict(zip(self.required, way, strict=True)) for way in ways)
        return filter(None, itertools.islice(fillings, _MOST_TRIES))

    def _hyperparameters(self) -> Iterator[tuple[str, Filled]]:
        """Lightning saves the constructor's own arguments, and its loader gives them all back."""
        for table in (t for t in self.tables if self.is_lightning and t.place == "hyper_parameters"):
            for name, value in table.values.items():
                if name in self.given or name in self.required or name == "_instantiator":
                    continue
                if name in self.named:  # It has a default, which is better than a download or a refusal.
                    is_wanted = (
                        name not in _IRRELEVANT and withheld_in(handed(value, name, table.place)) is None
                    )
                    is_wanted = is_wanted and not _is_same(value, self.named[name].default)
                else:
                    is_wanted = self._takes_any
                if is_wanted:
                    yield name, Filled(value, table)

    def arguments(self, filling: Filling) -> dict[str, Any]:
        """New ones at each call, since a constructor may change them."""
        has_table = any(filled.is_table for filled in filling.values())
        arguments = {k: v for k, v in self.given.items() if not (has_table and k in self._settings)}
        for name, (value, table, is_table) in filling.items():
            if table:
                value = handed(value, name, table.place)
            if is_table:
                dict.update(value, {"device": self.device} if "device" in value else {}, **self._settings)
                value = _as_annotated(value, self.named[name].annotation)
            arguments[name] = value
        return arguments

    def _choices(self, name: str) -> list[Filled]:
        if name == "device":
            return [Filled(self.device, None)]
        is_set = TABLE_NAME.fullmatch(name) or dataclasses.is_dataclass(self.named[name].annotation)
        sets = [Filled(table.values, table, True) for table in self.tables if is_set and table.is_whole]
        namesakes = [found for found in sets if found.table and found.table.name == name]
        others = [found for found in sets if found.table and found.table.name != name]
        own = Table("the options", "", {}, Rank.OTHER, is_whole=True)
        last = [Filled({}, own, True)] if is_set and self._settings else []
        return [*(namesakes or self._value(name)), *others, *last]

    def _value(self, name: str) -> list[Filled]:
        if not (holders := _surest([table for table in self.tables if name in table.values])):
            return []
        values = [handed(table.values[name], name, table.place) for table in holders]
        if withheld_in(values) is not None:
            Withheld(name, holders[0].place).refuse()
        if not all(_is_same(values[0], value) for value in values):
            places = " and ".join(f"{_shown(v)} in {t.place}" for v, t in zip(values, holders, strict=True))
            choice = spell(model_args={name: values[0]})
            raise UsageError(f"the model needs {name}, which is {places}", f"Give one, as in {choice}.")
        return [Filled(holders[0].values[name], holders[0])]

    def differences(self, filling: Filling, model: object) -> Iterator[Finding]:
        """A warning for each argument in use that the checkpoint has another value for."""
        defaults = {name: p.default for name, p in self.named.items() if p.default is not p.empty}
        filled = {name: found.value for name, found in filling.items() if not found.is_table}
        # A pickled model's fields have a check of their own, and a stray table may be of anything.
        tables = [t for t in self.tables if t.rank is not Rank.FIELDS and (t.rank < Rank.OTHER or not t.name)]
        for name, value in (self._passed_on(model) | defaults | dict(self.given) | filled).items():
            holders = [table for table in tables if table.values.get(name) is not None]
            rivals = holders if name in filled else _surest(holders)
            if name in filled or not any(_is_same(value, table.values[name]) for table in rivals):
                yield from _difference(name, value, rivals)
        for _, table, is_table in filling.values():
            if table and is_table:
                yield from self._misspelt(table)
                peers = [t for t in tables if t.is_whole and t.rank <= table.rank]
                peers = [t for t in peers if not t.place.startswith(f"{table.place}.")]
                for name in (name for name in table.values if name not in self.given):
                    rivals = [peer for peer in peers if peer.values.get(name) is not None]
                    yield from _difference(name, table.values[name], rivals)

    def _passed_on(self, model: object) -> dict[str, Any]:
        """For a factory with `**kwargs`: those arguments of its classes that the model keeps by name."""
        kinds = [kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.")]
        names = (p.name for kind in kinds if self._takes_any for p in parameters_of(kind))
        fields = getattr(model, "__dict__", {})
        return {name: fields[name] for name in names if name in fields and name not in self.named}

    def _misspelt(self, table: Table) -> Iterator[Finding]:
        for name in self._settings:
            if name not in table.values and (close := difflib.get_close_matches(name, table.values, 1, 0.85)):
                message = printable(f"{name} was given, which {table.place} lacks, though it has {close[0]}")
                yield Finding("saved-argument", (name,), message, Verdict.WARN, fix="Check its spelling.")

    def account(self, filling: Filling) -> str:
        by_place: dict[str, list[str]] = {}
        for name, (value, table, is_table) in filling.items():
            shown = name if is_table else f"{name}={_shown(value)}"
            by_place.setdefault(f" from {table.place or 'the file'}" if table else "", []).append(shown)
        parts = (f"{', '.join(names)}{place}" for place, names in by_place.items())
        return printable(f"built with {'; '.join(parts)}")

    def refusal(self, factory: str) -> UsageError:
        """For when an argument is `lacking`."""
        lacking, saved = self.lacking, {k: v for table in self.tables[::-1] for k, v in table.values.items()}
        saved = {name: value for name, value in saved.items() if isinstance(value, str | int | float)}
        cause = f"the factory {factory} needs {', '.join(lacking)}"
        next_step = f"Give {spell(model_args=dict.fromkeys(lacking, ...))} as the model was trained."
        close = [x for name in lacking for x in difflib.get_close_matches(name, saved, n=2, cutoff=0.6)]
        if len(lacking) == 1 and TABLE_NAME.fullmatch(lacking[0]):
            each = spell(model_args={"NAME": "VALUE"})
            next_step += (
                f" If that is a set of settings, give each as {each}, or in an args.json beside the weights."
            )
        if any(table.rank is Rank.FIELDS for table in self.tables):
            next_step += (
                f" Or have the pickled model rebuilt: give {spell('classes')} in place of {spell('model')}."
            )
        elif close:
            values = ", ".join(f"{name}={_shown(saved[name])}" for name in dict.fromkeys(close))
            next_step += f" Under other names the checkpoint has {printable(values)}."
        elif saved:
            next_step += f" The checkpoint has {summarize_keys(saved, 12)}."
        return UsageError(cause + ", which the checkpoint has not saved" * bool(self.tables), next_step)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    for eval_str in (True, False):  # An annotation may name what is imported for type checkers only.
        with suppress(Exception):
            return list(inspect.signature(function, eval_str=eval_str).parameters.values())
    return []


def _surest(tables: list[Table]) -> list[Table]:
    return [table for table in tables if table.rank == tables[0].rank]


def _as_annotated(settings: Settings, kind: Any) -> Any:
    if not (dataclasses.is_dataclass(kind) and isinstance(kind, type)):
        return settings
    fields = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    values = {name: settings[name] for name in fields if name in settings}
    return kind(
        **{k: _as_annotated(v, fields[k]) if isinstance(v, Settings) else v for k, v in values.items()}
    )


def _difference(name: str, value: Any, tables: list[Table]) -> Iterator[Finding]:
    for table in tables:
        saved = table.values[name]
        if name not in _IRRELEVANT and _is_plain(value) and _is_plain(saved) and not _is_same(value, saved):
            place = table.place or "the file"
            message = f"the model was built with {name}={_shown(value)}, and {place} has {_shown(saved)}"
            is_safe = withheld_in(handed(saved, name, place)) is None
            fix = f"If that is the model's, give {spell(model_args={name: saved})}." if is_safe else ""
            yield Finding("saved-argument", (name,), printable(message), Verdict.WARN, fix=fix)
            return


def _is_plain(value: Any, depth: int = 2) -> bool:
    if type(value) in (list, tuple):
        return depth > 0 and len(value) <= 64 and all(_is_plain(item, depth - 1) for item in value)
    return isinstance(value, str | int | float | None)


def _is_same(one: Any, other: Any) -> bool:
    """JSON and pickled models keep no difference between a list and a tuple."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    is_comparable = all(isinstance(value, str | int | float | dict | None) for value in (one, other))
    return is_comparable and (one is other or one == other)


def _shown(value: Any) -> str:
    return reprlib.repr(value)
