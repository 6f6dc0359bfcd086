"""The containers of config libraries, which become their values without the libraries' bookkeeping.

Any attribute that is not known to be bookkeeping makes it an ordinary object, of which everything is kept.
"""

import re
from collections.abc import Iterator
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.tree import TreePath
from ckptcompat.formats.pickles.builders.python import attributes_of
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import DICT, Call, fields_of, label, pairs_of

_OMEGACONF = re.compile(r"omegaconf\.\w+\.(Dict|List|Tuple)Config")
_OMEGACONF_NODE = re.compile(r"omegaconf\.\w+\.\w+(Node|Config)")
_OMEGACONF_METADATA = re.compile(r"omegaconf\.base\.(Container)?Metadata")
_ML_COLLECTIONS = re.compile(r"ml_collections\.[\w.]+\.(Frozen)?ConfigDict")
_REFERENCE = re.compile(r"ml_collections\.[\w.]+\.FieldReference")
_MM_CONFIG = re.compile(r"(mmcv\.utils|mmengine\.config)\.config\.Config")
_ARGUMENTS = re.compile(r"transformers\.\w+\.\w*TrainingArguments")
_ATTRIBUTE_DICT = re.compile(
    r"easydict\.EasyDict|addict\.(addict\.)?Dict|munch\.\w*Munch|yacs\.config\.CfgNode|box\.(\w+\.)?\w*Box"
    r"|(mmcv\.utils|mmengine\.config)\.config\.ConfigDict|(pytorch_)?lightning\w*\.[\w.]+\.AttributeDict"
)
# Those of yacs and Box. They also give away a subclass, such as detectron2's.
_BOOKKEEPING = "__immutable__", "__deprecated_keys__", "__renamed_keys__", "__new_allowed__", "_box_config"


def wraps_its_values(name: str) -> bool:
    """Whether the class is a config whose values are not simply its fields or its entries."""
    return any(pattern.fullmatch(name) for pattern in (_OMEGACONF, _ML_COLLECTIONS, _MM_CONFIG))


def is_omegaconf(name: str) -> bool:
    """Whether it is one of the classes that an OmegaConf config is made of."""
    return bool(_OMEGACONF_NODE.fullmatch(name) or _OMEGACONF_METADATA.fullmatch(name))


def is_unresolved(value: Any) -> bool:
    """Whether OmegaConf would take it for an interpolation, or for a missing value."""
    return isinstance(value, str) and ("${" in value or value == "???")


def build(reader: ReadContext, call: Call, path: TreePath) -> Any:
    """The values of a config, or None if the record is something else."""
    fields = fields_of(call.state)
    reader.spend(len(fields) // 2)
    values: Any
    if _OMEGACONF.fullmatch(call.name):
        values = _omegaconf(reader, fields, path)
        if isinstance(values, list) and call.name.endswith("TupleConfig"):
            values = tuple(values)
    elif _ML_COLLECTIONS.fullmatch(call.name) and _is_dict(content := fields.get("_fields")):
        values = reader.convert_pairs(((k, _bare(reader, v)) for k, v in pairs_of(content)), path)
    elif _MM_CONFIG.fullmatch(call.name):
        values = _mm_config(reader, call, path)
    elif _ARGUMENTS.fullmatch(call.name) and _is_dict(call.state) and not (call.args or call.entries):
        values = reader.convert_pairs(pairs_of(call.state), path)
    elif "box_options" in fields and call.name.startswith("box."):
        items = fields.get("items", call.items)
        values = reader.convert_items(items, path) if isinstance(items, list) else None
    elif call.name.startswith("box.") and call.state is None and [*map(type, call.args)] == [tuple]:
        values = tuple(reader.convert_items(call.args[0], path))  # A list of a frozen Box.
    else:
        values = _attribute_dict(reader, call, path)
    if values is not None:
        reader.note(conversions.PLAIN, f"turned {call.name} into its values", path)
        reader.set_aside.append((path, call.state))
    return values


def _is_dict(record: Any) -> bool:
    return isinstance(record, Call) and record.callee == DICT


def _omegaconf(reader: ReadContext, fields: dict[str, Any], path: TreePath) -> Any:
    def values(children: Any) -> Iterator[tuple[Any, Any]]:
        for key, child in children:
            if isinstance(value := _bare(reader, child), str) and "${" in value:
                reader.note(conversions.PLAIN, "kept an OmegaConf interpolation as text", (*path, label(key)))
            yield key, value

    # Each node is saved with its parent, so a part of a config brings the whole along.
    parent = fields.get("_parent")
    if isinstance(parent, Call) and parent.name.endswith("UnionNode"):
        parent = fields_of(parent.state).get("_parent")
    if isinstance(parent, Call):
        reader.named_if_unused.append((path, parent, "left out the OmegaConf config that it is a part of"))
    content = fields.get("_content")
    if isinstance(content, list | tuple):
        return reader.convert_items((item for _, item in values(enumerate(content))), path)
    return reader.convert_pairs(values(pairs_of(content)), path) if _is_dict(content) else None


def _bare(reader: ReadContext, record: Any) -> Any:
    """The record of a value, without the nodes that OmegaConf and ml_collections put around it."""
    for _ in range(limits.NESTING):
        if not isinstance(record, Call):
            break
        fields = fields_of(record.state)
        reader.spend(len(fields) // 2)
        if _REFERENCE.fullmatch(record.name) and "_value" in fields and not fields.get("_ops"):
            record = fields["_value"]
        elif not _OMEGACONF_NODE.fullmatch(record.name):
            break
        elif "_val" in fields:
            record = fields["_val"]
        # In place of its items a container may have None, an interpolation or the mark of a missing value.
        elif record.name.endswith("UnionNode") or isinstance(fields.get("_content", ()), str | None):
            record = fields.get("_content")
        else:
            break
    return record


def _mm_config(reader: ReadContext, call: Call, path: TreePath) -> Any:
    fields = fields_of(call.state)
    match (
        call.state
        if isinstance(call.state, tuple)
        else [*map(fields.get, ("_cfg_dict", "_filename", "_text"))]
    ):
        case (Call() as content, filename, text, *_) if isinstance(
            values := reader.convert(content, path), dict
        ):
            if filename or text:
                reader.note(conversions.LEFT_OUT, "left out the name and text of a config's file", path)
            reader.spend(len(values))
            return dict(values)
    return None


def _attribute_dict(reader: ReadContext, call: Call, path: TreePath) -> Any:
    pairs, state, default = pairs_of(call), call.state, None
    entries = fields_of(call)
    match call.args, state:
        case (Call() as initial,), None if _is_dict(initial) and not pairs:  # mmengine
            pairs, repeats_arguments = pairs_of(initial), True
        case (), (default, Call() as state) if call.name == "munch.DefaultMunch":
            repeats_arguments = True
        case _:  # addict gives its items to the constructor too.
            repeats_arguments = not call.args or (
                len(call.args) == len(pairs) and all(map(_is_same_pair, call.args, pairs))
            )
    attributes = [] if state is call else attributes_of(state)
    reader.spend((len(pairs) + len(attributes)) // 2)
    is_addict = repeats_arguments and bool(call.args) and bool(call.entries)
    is_marked = is_addict or any(name in _BOOKKEEPING for name, _ in attributes)
    if (
        call.kwargs
        or call.items
        or not (repeats_arguments and (is_marked or _ATTRIBUTE_DICT.fullmatch(call.name)))
    ):
        return None
    is_munch = call.name.startswith("munch.")  # Its state, like an old addict's, is a copy of its items.
    for index, (name, value) in enumerate(attributes):
        if (is_addict or is_munch) and len(attributes) == len(pairs) and _is_same(name, pairs[index][0]):
            continue
        if not (isinstance(name, str) and (name in _BOOKKEEPING or _is_same(entries.get(name, call), value))):
            return None
    if default is not None:
        reader.note(conversions.LEFT_OUT, "left out the default of a DefaultMunch", path)
    return reader.convert_pairs(pairs, path)


def _is_same_pair(argument: Any, pair: tuple[Any, Any]) -> bool:
    return isinstance(argument, tuple) and len(argument) == 2 and all(map(_is_same, argument, pair))


def _is_same(one: Any, other: Any) -> bool:
    """Pickle writes an object once, but a number each time."""
    if isinstance(one, float) and isinstance(other, float):
        return one.hex() == other.hex()
    return one is other or (isinstance(one, int | str) and type(one) is type(other) and one == other)
