"""Records what a release offers and stores, for `test_released.py` to hold later code to.

    python tests/release/snapshot.py tests/release/releases/NAME

Run it once for each release, with that release installed. It uses the public interface only.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ckptcompat

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
INPUTS = {
    "models.py": "models.py",
    "vocoder.pth": "0.3.1/train_adam_weight_norm_dim_none.pth",
    # Reference format 1, which users write themselves.
    "vocoder.npz": "0.3.1/train_adam_weight_norm_dim_none.npz",
    "conv.pth": "0.3.1/dp_root.pth",
    "words.pth": "0.3.1/tied_embedding.pth",
}
RULE_FILE = """\
format = 1
id = "direction"
transforms = [{ verb = "rename", key = "**.weight_v", to = "**.direction" }]
"""
MANIFEST = """\
format = 1

[defaults]
devices = "cpu"

[[model]]
name = "fits"
checkpoint = "conv.pth"
factory = "models.py:conv_net"
reference = "recorded.npz"

[[model]]
name = "misfit"
checkpoint = "conv.pth"
factory = "models.py:mlp"
inputs = ["2x6"]
"""
STORING = (
    "migrate vocoder.pth -o zip.pth",
    "migrate vocoder.pth -o legacy.pth --to 1.4",
    "migrate words.pth -o tied.safetensors",
    "migrate conv.pth -o shards/model.safetensors --max-shard-size 600B",
    "record conv.pth --model models.py:conv_net --input 2x3x8x8 -o recorded.npz",
    "zoo zoo.toml --no-cache --baseline baseline.json --update-baseline",
)
CHECKPOINTS = "zip.pth", "legacy.pth", "tied.safetensors", "shards"
# Between them these open every stored file, and give every exit code but those of signals.
USING = (
    "migrate zip.pth --check",
    "migrate vocoder.pth --check",
    "migrate vocoder.pth conv.pth absent.pth --dry-run",
    "migrate vocoder.pth --rules direction.toml --dry-run",
    "migrate conv.pth --model models.py:mlp --dry-run",
    "migrate conv.pth --to 9.9",
    "migrate legacy.pth -o new.pth --model models.py:vocoder --verify --reference vocoder.npz",
    "verify shards --model models.py:conv_net --reference recorded.npz --devices sim:2",
    "verify tied.safetensors --model models.py:word_model",
    "record conv.pth --model models.py:conv_net --input 2x3x8x8 -o new.npz",
    "inspect zip.pth --check-data",
    "diff vocoder.pth zip.pth",
    "zoo zoo.toml --no-cache --baseline baseline.json",
    "zoo zoo.toml --list",
    "rules weight-norm-g",
)
COMMANDS = "migrate", "verify", "record", "inspect", "diff", "zoo", "rules"


def copy_inputs():
    for name, fixture in INPUTS.items():
        shutil.copyfile(FIXTURES / fixture, name)


def run(line):
    words = sys.executable, "-m", "ckptcompat", *line.split()
    environment = os.environ | {"COLUMNS": "250", "NO_COLOR": "1"}
    return subprocess.run(words, capture_output=True, text=True, env=environment)


def library():
    """For each public name, its arguments or its members."""
    return {name: sorted(_features(getattr(ckptcompat, name))) for name in ckptcompat.__all__}


def _features(thing):
    if inspect.isfunction(thing):
        for index, parameter in enumerate(inspect.signature(thing).parameters.values()):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {index}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{place}: {parameter.name}{default}"
    elif issubclass(thing, enum.Enum):
        yield from (f"{member.name}={member.value}" for member in thing)
    elif dataclasses.is_dataclass(thing):
        yield from (f"field {index}: {field.name}" for index, field in enumerate(dataclasses.fields(thing)))
        yield from (name for name, value in vars(thing).items() if isinstance(value, property))
    else:
        yield from (f"is a {base.__name__}" for base in thing.__mro__[1:-1])
        yield f"exit_code={getattr(thing, 'exit_code', None)}"


def flags(command):
    return sorted(set(re.findall(r"(?<=\s)--?[a-z][a-z-]*", run(f"{command} --help").stdout)))


def outcome(line):
    """A command's exit code, and the keys of its JSON."""
    done = run(f"{line} --json")
    return [f"exit {done.returncode}", *sorted(set(_keys(json.loads(done.stdout), "")))]


def _keys(value, path):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}{key}"
        for member in item if isinstance(item, list) else [item]:
            yield from _keys(member, f"{path}{key}.")


def origin(checkpoint):
    return ckptcompat.inspect(checkpoint).origin.to_dict()


def main(release):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        copy_inputs()
        Path("direction.toml").write_text(RULE_FILE)
        Path("zoo.toml").write_text(MANIFEST)
        Path("shards").mkdir()
        for line in STORING:
            run(line).check_returncode()
        shutil.copytree(".", release / "stored", ignore=shutil.ignore_patterns(*INPUTS, "__pycache__", ".*"))
        interface = {
            "library": library(),
            "rules": [rule.id for rule in ckptcompat.rules()],
            "flags": {command: flags(command) for command in COMMANDS},
            "commands": {line: outcome(line) for line in USING},
            "origins": {name: origin(name) for name in CHECKPOINTS},
        }
        (release / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
        os.chdir(release)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
