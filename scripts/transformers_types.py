"""Judges ckptcompat by `from_pretrained` for every entry of transformers' conversion table.

    python scripts/transformers_types.py [TYPE...]

Each type is built small, given random weights and written by `save_pretrained`, which uses the old layout.
Both loaders then read that folder. The exit code is 1 if any values differ.
"""

import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from itertools import product

os.environ["HF_HUB_OFFLINE"] = "1"  # Some configs would fetch their backbone's.

import torch
import transformers
from transformers import conversion_mapping
from transformers.models.auto import configuration_auto, modeling_auto

import ckptcompat

MOST_ELEMENTS = 60_000_000
DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
# The largest value that an option keeps, by the end of its name. Nothing is run, so sizes need not agree.
WIDTHS = {
    r"experts$": 12,  # More than ten, so that their order as text is wrong.
    r"(intermediate|ffn|mlp)\w*$": 32,
    r"(vocab|codebook)_size\w*$": 64,
}
SIZES = WIDTHS | {
    r"(^|_)(heads?|groups?)$": 2,
    r"(experts_per_tok|dense_replace)$": 1,
    r"head_(dim|size)$": 16,
    r"(hidden|embed|projection|model|rank|condition)\w*$": 32,
}
# What some configs leave for the user to give.
UNSET = {r"^head_dim$": 16, r"^vocab_size$": 64, r"^n_\w+_experts$": 2, r"^num_experts_per_tok$": 1}


def shrink(config, depth, sizes):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, depth, sizes)
        elif value is None and (unset := next((n for p, n in UNSET.items() if re.search(p, name)), None)):
            vars(config)[name] = unset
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
    if name != name.lower() and name not in configuration_auto.CONFIG_MAPPING_NAMES:
        return [getattr(transformers, name)]
    tables = [table for key, table in sorted(vars(modeling_auto).items()) if key.endswith("MAPPING_NAMES")]
    names = [table[name] for table in tables if name in table]
    names = [found if isinstance(found, str) else found[0] for found in names if found]
    if not names:  # A part of a larger model.
        stem = configuration_auto.CONFIG_MAPPING_NAMES[name].removesuffix("Config")
        names = [f"{stem}{end}" for end in ("Model", "ForConditionalGeneration", "Encoder", "")]
    names.sort(key=lambda found: not re.search("CausalLM|ConditionalGeneration", found))
    return [getattr(transformers, found) for found in dict.fromkeys(names) if hasattr(transformers, found)]


def build(name):
    failure = LookupError("no class has this type")
    for kind in classes_of(name):
        for depth, sizes in product((4, 100), (SIZES, WIDTHS, {})):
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
                failure = error
    raise failure


def scrambled(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return model


def judge(name, folder):
    """The verdict, and what there is to say about it."""
    try:
        model = scrambled(build(name))
        model.save_pretrained(folder)
        theirs, info = type(model).from_pretrained(folder, config=model.config, output_loading_info=True)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    if info["missing_keys"] or info["unexpected_keys"]:
        return "not built", "from_pretrained does not take all that save_pretrained wrote"
    try:
        report = ckptcompat.load_state_dict(scrambled(model), folder)
    except ckptcompat.CheckpointError as error:
        return "refused", error.cause
    ours, expected = model.state_dict(), theirs.state_dict()
    keys = [key for key in expected if key not in report.missing_keys]
    if differing := [key for key in keys if not torch.equal(ours[key], expected[key].to(ours[key].dtype))]:
        return "differed", f"{len(differing)} keys, such as {differing[0]}"
    is_converted = any(change.rule == "library/transformers" for change in report.changes)
    return "matched" if is_converted else "matched as it was", ""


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
        print(f"{verdict:18} {name} {' '.join(detail.split())[:200]}".rstrip(), flush=True)
    summary = ", ".join(f"{number} {verdict}" for verdict, number in counts.most_common())
    print(f"transformers {transformers.__version__}, {counts.total()} entries: {summary}")
    return int("differed" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
