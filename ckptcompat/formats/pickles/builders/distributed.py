"""DTensors and ShardedTensors, as one rank pickles them."""

import math
from typing import Any, NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import JoinError
from ckptcompat.core.meshes import Cut, CuttingOrder, box_at, cutting_order
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Shape, StoredTensor, TreePath
from ckptcompat.formats import flat_shards
from ckptcompat.formats.pickles import shares
from ckptcompat.formats.pickles.builders.python import attributes_of
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, name_of
from ckptcompat.formats.pickles.shares import Place, Share
from ckptcompat.formats.pickles.storages import checked_shape, checked_sizes, is_size

_OLD_DTENSOR = "torch.distributed._tensor."


class _Mesh(NamedTuple):
    sizes: Shape
    coordinate: Shape
    rank: int | None
    world_size: int


def build(reader: ReadContext, cls: str, args: tuple[Any, ...], state: Any, path: TreePath) -> Share:
    """`args` are those of `_rebuild_wrapper_subclass`."""
    if (meshes := shares.meshes()) is None:
        raise flat_shards.fsdp_refusal()
    if cls.endswith(".ShardedTensor"):
        return _sharded_tensor(reader, state, path)
    fields = dict(attributes_of(state))
    spec, shape = _fields(fields["_spec"]), checked_shape(args[2])
    if (mesh := meshes.get(record := spec["mesh"])) is None:
        mesh = meshes[record] = _mesh(reader, record)
    order = _cutting_order(spec, mesh.sizes, len(shape), cls, path)
    box = box_at(mesh.coordinate, mesh.sizes, order, shape)
    cuts = [(mesh.coordinate[axis], mesh.sizes[axis]) for axes in order.values() for axis in axes]
    local = _local(reader, fields["_local_tensor"], tuple(map(len, box)), path)
    boxes = ((tuple(span.start for span in box), local),) if local.numel else ()
    return Share(local.dtype, shape, "DTensor", Place(mesh.rank, mesh.world_size, tuple(cuts)), boxes)


def _fields(record: Call) -> dict[Any, Any]:
    return {name: value for name, value in attributes_of(record.state) if isinstance(name, str)}


def _number(value: Any) -> int:
    if not is_size(value):
        raise ValueError
    return int(value)


def _unjoinable(path: TreePath, reason: str) -> JoinError:
    return JoinError(
        f"{dotted(path) or 'its tensor'} cannot be joined: {reason}",
        "Load it with the program that wrote it, and save `full_tensor()` of each tensor.",
    )


def _local(reader: ReadContext, record: Any, sizes: Shape, path: TreePath) -> StoredTensor:
    if not isinstance(local := reader.convert(record, path), StoredTensor):
        raise _unjoinable(path, "a rank's share of it is no plain tensor")
    # An empty share may have any number of dimensions.
    if local.shape != sizes and (local.numel or math.prod(sizes)):
        raise _unjoinable(path, f"this rank holds {list(local.shape)} where its place has {list(sizes)}")
    return local


def _mesh(reader: ReadContext, record: Call) -> _Mesh:
    fields = _fields(record)
    coordinate = checked_sizes(fields["_coordinate_on_dim"])
    if "_layout" in fields:
        layout = _fields(fields["_layout"])
        axes = [_fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
        sizes = tuple(_extent(reader, axis) for axis in (axes if isinstance(axes, tuple | list) else [axes]))
        ranks = fields.get("_flatten_rank_map", ())
    else:
        sizes, ranks = reader.convert(fields["mesh"], ()).shape, fields.get("_flatten_mesh_list", ())
    if not all(at < size for at, size in zip(coordinate, sizes, strict=True)):
        raise ValueError
    # Only the newest releases save the rank. Some before them list the ranks of a sub-mesh's parent.
    if (rank := fields.get("_rank")) is None and len(ranks) == math.prod(sizes):
        rank = ranks[sum(at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(coordinate))]
    reader.spend(len(ranks))
    world_size = max(math.prod(sizes), _number(max(ranks, default=0)) + 1)
    return _Mesh(sizes, coordinate, None if rank is None else _number(rank), world_size)


def _extent(reader: ReadContext, axis: Any) -> int:
    """The size of a mesh's axis, which may have been flattened from several."""
    if not isinstance(axis, tuple | list):
        return _number(axis)
    reader.spend(len(axis) + 1)
    extent = 1
    for part in axis:
        if (extent := extent * _extent(reader, part)) > limits.RANKS:
            raise limits.exceeded("ranks", limits.RANKS)
    return extent


def _cutting_order(spec: dict[Any, Any], sizes: Shape, ndim: int, cls: str, path: TreePath) -> CuttingOrder:
    cuts = [
        _cut(x, ndim, path) if size > 1 else None for x, size in zip(spec["placements"], sizes, strict=True)
    ]
    entries = (entry.args for entry in (spec.get("shard_order") or ())[: limits.RANK])
    order = cutting_order(cuts, sizes, ((range(ndim)[dim], checked_sizes(axes)) for dim, axes in entries))
    if order is None:
        raise _unjoinable(path, "its shards interleave in a way that the mesh does not explain")
    is_plain = all(cut.split_factor == 1 for cut in cuts if cut)
    if is_plain and cls.startswith(_OLD_DTENSOR) and any(len(axes) > 1 for axes in order.values()):
        raise _unjoinable(
            path, "it is cut twice along one dimension, and this old release hides in which order"
        )
    return order


def _cut(placement: Call, ndim: int, path: TreePath) -> Cut | None:
    if (kind := placement.name.rpartition(".")[2]) == "Replicate":
        return None
    if kind not in ("Shard", "_StridedShard"):
        pending = "each rank holds a term of a sum that was never reduced"
        raise _unjoinable(path, f"its placement is {kind}: {pending if 'Partial' in kind else 'unknown'}")
    fields = _fields(placement)
    return Cut(range(ndim)[fields["dim"]], _number(fields["split_factor"]) if kind == "_StridedShard" else 1)


def _sharded_tensor(reader: ReadContext, state: Any, path: TreePath) -> Share:
    local_shards, metadata, group, *_ = state
    metadata, group = _fields(metadata), _fields(group)
    properties = metadata["tensor_properties"]
    dtype = properties.state[0] if isinstance(properties.state, tuple) else _fields(properties)["dtype"]
    reader.spend(len(local_shards))
    boxes = []
    for shard in map(_fields, local_shards):
        where = _fields(shard["metadata"])
        local = _local(reader, shard["tensor"], checked_shape(where["shard_sizes"]), path)
        boxes += [(checked_sizes(where["shard_offsets"]), local)] if local.numel else []
    rank, world_size, index, count = (
        _number(group[name])
        for name in ("global_rank", "global_world_size", "local_rank", "local_world_size")
    )
    share = Share(
        DTYPES[name_of(dtype).removeprefix("torch.")],
        checked_shape(metadata["size"]),
        "ShardedTensor",
        Place(rank, world_size, ((index, count),)),
        tuple(boxes),
    )
    if index >= count or any(local.dtype != share.dtype for local in share.parts):
        raise ValueError
    return share
