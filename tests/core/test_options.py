"""Options are declared once, checked before any work, and named as each front end's user types them."""

import ast
import dataclasses
import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptcompat
from ckptcompat import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import Option, spelled_by
from ckptcompat.core.options.flags import as_flags
from ckptcompat.core.options.groups import MigrateOptions, RuleOptions
from ckptcompat.zoo.manifest.keys import as_keys

from tests.support.helpers import ROOT, cli, old_file, python
from tests.support.zoos import checked, model, own_cache  # noqa: F401

SOURCES = sorted((ROOT / "ckptcompat").rglob("*.py"))


def with_head(path):
    torch.save({"module.body": torch.ones(1), "module.head": torch.ones(1)}, path)
    return path


def test_options_given_as_iterators_hold_for_every_file():
    sources = [with_head("a.pth"), with_head("b.pth")]
    ckptcompat.migrate_all(sources, "out", drop=iter(["module.head"]), skip_rules=iter(["module-prefix"]))
    assert [list(torch.load(f"out/{name}", weights_only=True)) for name in sources] == [["module.body"]] * 2


def test_a_misspelt_keyword_is_refused_before_any_work():
    with pytest.raises(TypeError, match=r"migrate_all\(\) .* 'dorp'. Did you mean 'drop'"):
        ckptcompat.migrate_all([with_head("a.pth")], "out", dorp=["head"])
    with pytest.raises(TypeError, match=r"load\(\) missing a required argument: 'source'"):
        ckptcompat.load()
    assert not Path("out").exists()


@pytest.mark.parametrize("call", [ckptcompat.migrate, ckptcompat.migrate_all])
@pytest.mark.parametrize(
    "wrong", [{"timeout": -5}, {"batch_dim": "x"}, {"inputs": "2x3"}, {"dtype": "int3"}, {"drop": [3]}]
)
def test_a_wrong_value_is_refused_whether_or_not_it_would_be_used(call, wrong):
    with pytest.raises(UsageError, match=f"{next(iter(wrong))}="):
        call(old_file(), "out", **wrong)
    assert not Path("out").exists()


def test_limits_for_verifying_are_still_accepted_without_it():
    assert ckptcompat.migrate(old_file(), timeout=30, batch_dim=1).destination == "old.migrated.pth"


def test_options_are_frozen_and_stay_as_they_are_when_passed_on():
    options = MigrateOptions(
        to="1.x", rename={"a": "b"}, dtype="bf16", max_shard_size="1KiB", select=["a", 0]
    )
    assert (str(options.to), options.rename, options.max_shard_size) == ("1.13", ("a=b",), 1024)
    assert dataclasses.replace(options) == options
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.drop = ()


def test_a_declared_option_reaches_the_signatures_and_their_help():
    for call in (ckptcompat.load, ckptcompat.load_state_dict, ckptcompat.migrate, ckptcompat.verify):
        for name, option in RuleOptions.declared().items():
            assert inspect.signature(call).parameters[name].default == ()
            assert option.help in call.__doc__


@pytest.mark.slow
def test_mypy_sees_the_keywords():
    calls = {
        "migrate('a.pth', 'b.pth', drop='fc', rename={'a': 'b'}, to='1.4').changes": False,
        "load(source='a.pth', select=('a', 0), strict=False)": False,
        "migrate('a.pth', dorp='fc')": True,
        "load('a.pth', drop=3)": True,
        "verify('a.py:f', ddp='2')": True,
        "check_zoo('zoo.toml').nonsense": True,
    }
    Path("caller.py").write_text("import ckptcompat as c\n" + "".join(f"c.{call}\n" for call in calls))
    done = python("-m", "mypy", "--follow-imports=silent", Path("caller.py").resolve(), cwd=ROOT)
    flagged = {int(number) - 2 for number in re.findall(r"caller.py:(\d+): error", done.stdout)}
    assert flagged == {index for index, is_wrong in enumerate(calls.values()) if is_wrong}, done.stdout


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"]), min_size=1), min_size=1, max_size=3))
def test_advice_can_be_pasted_into_each_front_end(keys):
    assert eval(f"dict({spell(drop=keys)})") == {"drop": keys}
    with spelled_by(as_flags):
        assert shlex.split(spell(drop=keys)) == [word for key in keys for word in ("--drop", key)]
    with spelled_by(as_keys):
        assert tomllib.loads(spell(drop=keys))["drop"] in (keys, keys[0])


@pytest.mark.slow
def test_one_hint_reads_differently_in_each_front_end():
    table = model(checkpoint="wrapped.pth")
    torch.save({f"net.{key}": value for key, value in torch.load("net.pth").items()}, "wrapped.pth")
    (change,) = ckptcompat.migrate("wrapped.pth", model="nets.py:net", dry_run=True).changes
    assert 'rename=["net="] confirms it' in change.hint
    assert "--rename net= confirms it" in cli("verify", "wrapped.pth", "--model", "nets.py:net").stdout
    assert 'rename = "net=" confirms it' in checked(table)["net"].changes[0].hint


@pytest.mark.slow
def test_a_key_that_looks_like_an_option_stays_text():
    table = model(checkpoint="odd.pth")
    torch.save(torch.load("net.pth") | {"--drop": torch.ones(1)}, "odd.pth")
    assert checked(table)["net"].findings[0].message.endswith(": --drop")


def test_advice_names_only_declared_options_and_never_on_import():
    ckptcompat.check_zoo  # noqa: B018 - importing it declares the zoo's options.
    named = set()
    for path in SOURCES:
        tree = ast.parse(path.read_text())
        inside = {node for f in ast.walk(tree) if isinstance(f, ast.FunctionDef) for node in ast.walk(f)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "spell":
                assert node in inside, f"{path}:{node.lineno}"
                named |= {keyword.arg for keyword in node.keywords if keyword.arg}
                named |= {word.value for word in node.args if isinstance(word, ast.Constant)}
    assert "drop" in named
    assert named <= Option.by_name.keys()


def test_only_the_command_line_spells_a_flag():
    ckptcompat.check_zoo  # noqa: B018
    flags = {flag for option in Option.by_name.values() for flag in option.flags} | {"--propose", "--check"}
    texts = [
        (path.name, node.value)
        for path in SOURCES
        if "cli" not in path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value not in flags
    ]
    texts += [(rule.id, f"{rule.title} {rule.explanation}") for rule in ckptcompat.rules()]
    texts += [(path.name, path.read_text()) for path in (ROOT / "rules").rglob("*.toml")]
    assert [(place, text) for place, text in texts if flags & set(re.findall(r"--[a-z-]+", text))] == []


def test_a_word_for_no_does_not_overwrite():
    Path("new.pth").write_text("mine")
    with pytest.raises(UsageError, match="overwrite="):
        ckptcompat.migrate(old_file(), "new.pth", overwrite="False")
    assert Path("new.pth").read_text() == "mine"


def test_the_name_of_a_flag_leads_to_its_keyword():
    with pytest.raises(TypeError, match="Did you mean 'overwrite'"):
        ckptcompat.migrate_all([old_file()], force=True)


def test_inputs_given_as_an_iterator_are_kept():
    assert MigrateOptions(model="m.py:net", verify=True, inputs=iter(["5x4"])).inputs == ["5x4"]


def test_a_rule_files_text_in_place_of_its_name_is_refused():
    with pytest.raises(UsageError, match="cannot read this rule file"):
        ckptcompat.load(old_file(), rules="# " + "long " * 100)


def test_a_batch_that_writes_nothing_leaves_no_folder():
    Path("kept").mkdir()
    report = ckptcompat.migrate_all([with_head("a.pth")], "kept/new/out", allow_missing="head")
    assert (len(report.refusals), list(Path("kept").iterdir())) == (1, [])


@pytest.mark.parametrize(
    "line", ['rename = { "fc" = true }', 'select = ["a", "b"]', "timeout = true", 'model_args = "width=3"']
)
def test_a_manifests_wrong_value_is_refused_and_quoted_as_toml(line):
    Path("zoo.toml").write_text(f'[[model]]\ncheckpoint = "{with_head("a.pth")}"\nfactory = "m:f"\n{line}\n')
    with pytest.raises(UsageError) as caught:
        ckptcompat.list_zoo("zoo.toml")
    assert line in str(caught.value)


def test_a_checkpoint_in_place_of_a_manifest_is_not_called_badly_encoded():
    with pytest.raises(UsageError, match="a binary file"):
        ckptcompat.list_zoo(with_head("a.pth"))


@pytest.mark.slow
def test_a_zoo_advises_a_key_that_mends_the_model():
    table = model()
    torch.save(torch.load("net.pth", weights_only=True) | {"aux.weight": torch.ones(1)}, "net.pth")
    (finding,) = checked(table)["net"].findings
    (advice,) = re.findall(r'drop = "\w+"', finding.fix)
    assert checked(table | tomllib.loads(advice))["net"].verdict == "pass"
