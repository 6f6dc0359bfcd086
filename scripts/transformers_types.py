"""Judges ckptcompat by `from_pretrained` for every entry of transformers' conversion table.

    python scripts/transformers_types.py [TYPE...]

Each type is built small, given random weights and written by `save_pretrained`, which uses the old layout.
Both loaders then read that folder. "Unasked" means that it fitted without the conversions of transformers.
The exit code is 1 if any values differ, or ckptcompat refuses.
"""

import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some configs would fetch their backbone's.

import torch
import transformers
from transformers import conversion_mapping

import ckptcompat

VERDICTS = "differed", "refused", "matched", "matched unasked", "no judge"
MOST_ELEMENTS = 60_000_000
DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
HIDDEN = r"(hidden|embed|projection|model|rank|condition|adapter_\w+_(dim|size)|base_channels)\w*$"
# The largest value that an option keeps, by the end of its name. Nothing is run, so sizes need not agree.
WIDTHS = {
    r"experts$": 12,  # More than ten, so that their order as text is wrong.
    r"(intermediate|ffn|mlp)\w*$": 32,
    r"(vocab|codebook)_size\w*$": 64,
    r"num_filters$": 2,
}
SIZES = WIDTHS | {
    r"(?<!_d)(^|_)(heads?|groups?)$": 2,
    r"(experts_per_tok|dense_replace)$": 1,
    r"head_(dim|size)$": 16,
    HIDDEN: 32,
}
# For rotary sections that must add up to the size of a head.
WIDE_HEADS = SIZES | {r"head_(dim|size)$": 128, HIDDEN: 256}
# What some configs leave for the user to give.
UNSET = {r"^head_dim$": 16, r"^vocab_size$": 64, r"^n_\w+_experts$": 2, r"^num_experts_per_tok$": 1}
UNSET |= {r"^index_\w+_(heads|dim)$": 2, r"^vocabulary_map$": {"<|extra_200|>": 1}}


def shrink(config, depth, sizes):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, depth, sizes)
        elif value is None and (unset := next((n for p, n in UNSET.items() if re.search(p, name)), None)):
            vars(config)[name] = unset
        elif (
            value is None
            and name.endswith("layer_types")
            and (layers := vars(config).get("num_hidden_layers"))
        ):
            vars(config)[name] = ["sparse" if name.startswith("mlp") else "full_attention"] * layers
        elif type(value) is list and name.endswith("intermediate_size"):
            vars(config)[name] = [min(size, 32 + 8 * index) for index, size in enumerate(value)]
        elif type(value) is not int:
            continue
        elif DEPTH.search(name):
            if value > depth:
                lists = {k: v[:depth] for k, v in vars(config).items() if type(v) is list and len(v) == value}
                vars(config).update(lists | {name: depth})
        elif re.search(r"(pad|padding)_(token_id|idx|index)$", name):
            vars(config)[name] = 0
        else:
            vars(config)[name] = min(value, next((n for p, n in sizes.items() if re.search(p, name)), value))


def classes_of(name):
    """The table is keyed by class or by model type. For a type, classes with a head come first."""
    if name in transformers.CONFIG_MAPPING:
        name = transformers.CONFIG_MAPPING[name].model_type  # It may be an alias.
    folders = Path(transformers.models.__file__).parent.glob("*/")
    mention = re.compile(rf'^class {name}\(|^    model_type\b.*= "{name}"', re.MULTILINE)
    found = []
    for folder in folders:
        if any(mention.search(text) for text in sources(folder)):
            for file in folder.glob("modeling_*.py"):
                found += vars(import_module(f"transformers.models.{folder.name}.{file.stem}")).values()
    kinds = [x for x in found if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)]
    kinds = [x for x in kinds if name in (x.__name__, getattr(x.config_class, "model_type", None))]
    kinds = [x for x in kinds if "PreTrained" not in x.__name__]
    ends = "CausalLM", "ConditionalGeneration", "Model"
    return sorted(kinds, key=lambda kind: [not kind.__name__.endswith(end) for end in ends])


@cache
def sources(folder):
    return [file.read_text() for file in folder.glob("*.py") if file.name.startswith(("modeling", "config"))]


def build(name):
    failures = []
    for kind, depth, sizes in product(classes_of(name), (4, 100), (SIZES, WIDE_HEADS, WIDTHS, {})):
        try:
            config = kind.config_class()
            shrink(config, depth, sizes)
            with torch.device("meta"):
                size = sum(tensor.numel() for tensor in kind(config).state_dict().values())
            if size > MOST_ELEMENTS:
                raise MemoryError(f"{size:,} elements")
            config.validate()
            return kind(config)
        except Exception as error:
            failures.append(error)
    raise failures[0] if failures else LookupError("no class has this type")


def save_as_of_old(model, folder):
    """`save_pretrained` puts an old prefix back only for a model that was loaded with it."""
    model._weight_conversions = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    model.save_pretrained(folder)


def scrambled(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return model


def judge(name, folder):
    """The worse verdict of the two ways to save, and what there is to say about it."""
    try:
        model = scrambled(build(name))
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    savers = type(model).save_pretrained, save_as_of_old
    verdicts = [compare(model, save, Path(folder, save.__name__)) for save in savers]
    return min(verdicts, key=lambda verdict: VERDICTS.index(verdict[0]))


def compare(model, save, folder):
    try:
        save(model, folder)
        theirs, info = type(model).from_pretrained(folder, config=model.config, output_loading_info=True)
    except Exception as error:
        return "no judge", f"{type(error).__name__}: {error}"
    if info["missing_keys"] or info["unexpected_keys"]:
        return "no judge", "from_pretrained does not take all that save_pretrained wrote"
    try:
        report = ckptcompat.load_state_dict(scrambled(model), folder)
    except ckptcompat.CheckpointError as error:
        return "refused", error.cause
    ours, expected = model.state_dict(), theirs.state_dict()
    keys = [key for key in expected if key not in report.missing_keys]
    if differing := [key for key in keys if not torch.equal(ours[key], expected[key].to(ours[key].dtype))]:
        return "differed", f"{len(differing)} keys, such as {differing[0]}"
    is_converted = any(change.rule == "library/transformers" for change in report.changes)
    return "matched" if is_converted else "matched unasked", ""


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in names or sorted(
        conversion_mapping._build_checkpoint_conversion_mapping().keys() - {"legacy"}
    ):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = judge(name, folder)
        counts[verdict] += 1
        print(f"{verdict:16} {name} {' '.join(detail.split())[:200]}".rstrip(), flush=True)
    summary = ", ".join(f"{number} {verdict}" for verdict, number in counts.most_common())
    print(f"transformers {transformers.__version__}, {counts.total()} entries: {summary}")
    return int("differed" in counts or "refused" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
