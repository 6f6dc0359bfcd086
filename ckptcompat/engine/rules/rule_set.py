"""The rules of one run."""

from collections.abc import Callable, Iterable, Iterator

from ckptcompat.engine.rules.rule import Policy, Rule, Scope
from ckptcompat.transforms.torch_history.layers import Reroot, Unwrap


class RuleSet:
    """Rules in the order in which they are tried, and what they declare about wrappers and prefixes."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = tuple(rules)
        unwraps = [(rule.declaration, rule) for rule in self if isinstance(rule.declaration, Unwrap)]
        # By the key segment that the wrapper adds. The hidden ones add it to `_metadata` only.
        self.wrappers = {verb.segment: rule for verb, rule in unwraps if verb.segment}
        self.hidden_wrappers = {verb.segment: rule for verb, rule in unwraps if verb.hidden}
        # Those that no library gives to a real child, as some do `module`.
        self.sure_wrappers = self.wrappers.keys() - {"module"}
        # The rule that lets a state dict move to another place in the model.
        self.reroot = next((rule for rule in self if isinstance(rule.declaration, Reroot)), None)
        self._under: dict[tuple[Policy, Scope], list[Rule]] = {}
        for rule in self:
            if not rule.declaration:
                self._under.setdefault((rule.policy, rule.scope), []).append(rule)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def under(self, policy: Policy, scope: Scope) -> list[Rule]:
        """The rules to try, place by place, on one kind of dict."""
        return self._under.get((policy, scope), [])

    def without(self, is_left_out: Callable[[Rule], bool]) -> "RuleSet":
        return RuleSet(rule for rule in self if not is_left_out(rule))

    def by_id(self) -> dict[str, list[Rule]]:
        """The cases of each rule file."""
        cases: dict[str, list[Rule]] = {}
        for rule in self:
            cases.setdefault(rule.id, []).append(rule)
        return cases
