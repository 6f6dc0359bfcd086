"""How many keys a proposal pairs, and how many wrongly, on real architectures with scrambled keys.

    python benchmarks/pairing.py [--held-out] [--seeds 5] [--first-seed 0] [--rate 0.5] [--show]

It needs torchvision, timm and transformers. The scrambler knows nothing of the matcher: it shares no code or
word list with it. Each proposal is applied as a rule file, and judged by where the file's tensors end up.
"""

import argparse
import random
import re
import string
import time
from collections import Counter
from collections.abc import Callable

import torch

from ckptcompat.core import releases
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.reports import Origin
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.proposal import propose
from ckptcompat.engine.rewriter import Rewriter
from ckptcompat.engine.rules.loading import with_rule_text
from ckptcompat.engine.rules.rule import Scope
from ckptcompat.engine.rules.rule_set import RuleSet
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights.user_edits import UserEdits
from ckptcompat.models.describe import describe
from ckptcompat.tensors.bridge import BorrowedTensor

TUNING = {
    "torchvision": "resnet50 densenet121 mobilenet_v3_large vit_b_16 vgg16_bn",
    "timm": "convnext_tiny swin_tiny_patch4_window7_224 efficientnet_b0 mixer_b16_224",
    "transformers": "bert gpt2 llama t5 clip dinov2",
}
# The matcher was written without these.
HELD_OUT = {
    "torchvision": "regnet_y_800mf inception_v3 shufflenet_v2_x1_0 maxvit_t mnasnet1_0 squeezenet1_1",
    "timm": "deit3_small_patch16_224 resnest26d poolformer_s12 levit_128 xcit_tiny_12_p16_224 dla34",
    "transformers": "whisper bart distilbert gpt_neox wav2vec2 qwen2 segformer deberta-v2",
}
Path = tuple[str, ...]


def build(library: str, name: str) -> torch.nn.Module:
    if library == "transformers":
        import transformers

        with torch.device("meta"):
            return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    import timm
    import torchvision

    make = timm.create_model if library == "timm" else torchvision.models.get_model
    try:
        with torch.device("meta"):
            return make(name)
    except (NotImplementedError, RuntimeError):  # It computes its widths with tensors.
        return make(name).to("meta")


class Scrambler:
    """Changes names as a refactoring does: alike in every block of a stack, and never two into one."""

    def __init__(self, keys: list[str], seed: str, rate: float) -> None:
        self.random, self.rate = random.Random(seed), rate
        self.paths = {key: tuple(key.split(".")) for key in keys}

    def scrambled(self) -> dict[str, str]:
        """The model's key for each key of the file, sorted as safetensors sorts them."""
        for step in (self.renumber, self.flatten, self.dissolve, self.insert, self.gather):
            for _ in range(self.random.randint(0, 2)):
                step()
        stems = sorted({stem(segment) for path in self.paths.values() for segment in path[:-1]} - {""})
        for old in stems:
            if self.random.random() < self.rate:
                self.rename(old)
        if self.random.random() < 0.25:
            leaves = {"weight": self.word(), "bias": self.word()}
            self.change(lambda path: (*path[:-1], leaves.get(path[-1], path[-1])))
        return dict(sorted((".".join(path), key) for key, path in self.paths.items()))

    def change(self, function: Callable[[Path], Path]) -> None:
        changed = {key: function(path) for key, path in self.paths.items()}
        before, after = ({path[:-1] for path in paths.values()} for paths in (self.paths, changed))
        if len(set(changed.values())) == len(changed) and len(before) == len(after):
            self.paths = changed

    def word(self) -> str:
        return "".join(self.random.choices(string.ascii_lowercase, k=self.random.randint(3, 7)))

    def rename(self, old: str) -> None:
        """Half of the new names keep nothing of the old; the others are shortened, extended or respelled."""
        related = old[:3], old[0] + re.sub("[aeiou_]", "", old[1:]), f"{old}_{self.word()}", old.title()
        new = self.word() if self.random.random() < 0.5 else self.random.choice(related)
        if all(stem(segment) != new for path in self.paths.values() for segment in path):
            self.change(lambda p: (*(new + x[len(old) :] if stem(x) == old else x for x in p[:-1]), p[-1]))

    def at(self, wanted: Callable[[Path, int], bool], function: Callable[[Path, int], Path]) -> None:
        """Change one kind of layer, chosen among those that are wanted."""
        kinds = {kind(p[: i + 1]) for p in self.paths.values() for i in range(len(p) - 1) if wanted(p, i)}
        if kinds:
            n = len(chosen := self.random.choice(sorted(kinds)))
            self.change(
                lambda p: function(p, n - 1) if kind(p[:-1][:n]) == chosen and wanted(p, n - 1) else p
            )

    def insert(self) -> None:
        word = self.word()
        self.at(lambda p, i: True, lambda p, i: (*p[:i], word, *p[i:]))

    def dissolve(self) -> None:
        self.at(lambda p, i: p[i] == stem(p[i]) and i < len(p) - 2, lambda p, i: p[:i] + p[i + 1 :])

    def gather(self) -> None:
        """Move some of a layer's children into a new one."""
        word, names = self.word(), sorted({stem(x) for path in self.paths.values() for x in path} - {""})
        members = set(self.random.sample(names, len(names) // 2))
        self.at(
            lambda p, i: i < len(p) - 2,
            lambda p, i: (*p[: i + 1], word, *p[i + 1 :]) if stem(p[i + 1]) in members else p,
        )

    def renumber(self) -> None:
        """Count from 1, or leave gaps, as layers without weights do."""
        step, start = self.random.choice([(1, 1), (2, 0), (3, 1)])
        self.at(
            lambda p, i: p[i].isdigit(), lambda p, i: (*p[:i], str(int(p[i]) * step + start), *p[i + 1 :])
        )

    def flatten(self) -> None:
        """Turn `layers.3` into `layers3`."""
        self.at(
            lambda p, i: i > 0 and p[i].isdigit() and p[i - 1] == stem(p[i - 1]),
            lambda p, i: (*p[: i - 1], p[i - 1] + p[i], *p[i + 1 :]),
        )


def stem(segment: str) -> str:
    return segment.rstrip(string.digits)


def kind(path: Path) -> Path:
    return tuple(re.sub(r"\d+", "#", segment) for segment in path)


def score(model: torch.nn.Module, spec: ModelSpec, truth: dict[str, str], show: bool) -> Counter[str]:
    """Count the keys whose names changed, and those that were moved although they did not."""
    state = model.state_dict()
    draft = DictDraft((), {old: BorrowedTensor.of(state[new]) for old, new in truth.items()}, spec)
    start = time.process_time()
    proposal = propose(draft, Fit.of(draft, spec, PlanSettings.parse(releases.NEWEST)))
    tally = Counter(files=1, ms=round(1000 * (time.process_time() - start)))
    if proposal.rule_file:
        rules = with_rule_text(RuleSet([]), proposal.rule_file, "guess")
        settings = PlanSettings(releases.NEWEST, rules)
        UserEdits(Rewriter(draft, Scope.WEIGHTS, Origin(None, None, ()), settings)).apply_unmatched()
        tally["patterns"] = len(list(rules))
    ends = {old: key for key in draft.entries for old in draft.lineage(key).origins}
    for old, new in truth.items():
        end = ends[old]
        is_right = end in spec.entries and spec.entries[end].tie == spec.entries[new].tie
        is_right = (is_right or end == new) and draft.lineage(end).is_direct
        if old != new or not is_right:
            outcome = "right" if is_right else "open" if end == old != new else "wrong"
            tally.update(["keys", outcome])
            if show and outcome != "right" and tally[outcome] <= 3:
                print(f"    {outcome}: {old} is {new}, and went to {end}")
    return tally


def line(name: str, tally: Counter[str]) -> str:
    keys, files = max(tally["keys"], 1), tally["files"]
    return (
        f"{name:32} {tally['keys']:7,} keys  {tally['right'] / keys:7.2%} paired  {tally['wrong']:4} wrong"
        f"  {tally['patterns'] / files:5.1f} patterns  {tally['ms'] / files:5.0f} ms a file"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--held-out", action="store_true", help="architectures that it was written without")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rate", type=float, default=0.5, help="the share of layer names that change")
    parser.add_argument("--show", action="store_true", help="print some keys that are open or wrong")
    options = parser.parse_args()
    total: Counter[str] = Counter()
    for library, names in (HELD_OUT if options.held_out else TUNING).items():
        for name in names.split():
            model, tally = build(library, name), Counter[str]()
            spec = describe(model)
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                scrambler = Scrambler(list(spec.entries), f"{name} {options.held_out} {seed}", options.rate)
                tally += score(model, spec, scrambler.scrambled(), options.show)
            print(line(name, tally), flush=True)
            total += tally
    print(line("all", total))
    return int(total["right"] < 0.95 * total["keys"] or 1000 * total["wrong"] >= total["keys"])


if __name__ == "__main__":
    raise SystemExit(main())
