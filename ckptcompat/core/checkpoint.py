"""A checkpoint that has been read."""

from dataclasses import dataclass, field, replace
from typing import Any

from ckptcompat.core.recorded import RecordedModel
from ckptcompat.core.reports import Change, EmbeddedSource, Evidence, Layer, Layout


@dataclass
class Checkpoint:
    """What a reader returns. Its tensors can be read for as long as the file is open."""

    root: Any
    # The id of its row in the table of containers.
    container: str
    evidence: list[Evidence] = field(default_factory=list)
    # What reading itself changed, such as an object that became a dict.
    conversions: list[Change] = field(default_factory=list)
    # What an earlier migration wrote about the file's origin.
    origin_record: bytes | None = None
    # The text entries of a safetensors header.
    annotations: dict[str, str] = field(default_factory=dict)
    # Every name that an ordinary unpickler would have imported.
    names: set[str] = field(default_factory=set)
    layers: list[Layer] = field(default_factory=list)
    # The pickled models, by the id of the state dict that each became.
    recorded: dict[int, RecordedModel] = field(default_factory=dict)
    sources: list[EmbeddedSource] = field(default_factory=list)
    # Whether it came out of an archive or was compressed.
    is_packed: bool = False
    # The names by which `select` led to it through archives, outermost first.
    members: tuple[str, ...] = ()
    # Whether it holds bytes that start as a checkpoint does.
    has_nested: bool = False
    # Its length in bytes, for a container that another may follow in the same file.
    end: int | None = None
    # If it was joined from ranks.
    layout: Layout | None = None
    # The optimizers that were saved with `flatten_optimizer_state_dict`, and are ordinary ones now.
    unflattened: tuple[str, ...] = ()
    # The stem of the name under which `torch.save` wrote a zip, which no copy or rename changes.
    saved_as: str = ""
    # Of a Trainer or Accelerate folder: the files beside the weights that were not read, and where the
    # weights are if they were.
    unread: tuple[str, ...] = ()
    weights_at: str | None = None

    def include(self, inner: "Checkpoint", name: str) -> None:
        """Take over what reading showed of a checkpoint that is now the part `name` of this one."""

        def below(*keys: str) -> tuple[str, ...]:
            return tuple(".".join(filter(None, (name, key))) for key in keys)

        self.conversions += [replace(x, keys=below(*x.keys or [""])) for x in inner.conversions]
        self.layers += [replace(layer, path=below(layer.path)[0]) for layer in inner.layers]
        self.recorded |= inner.recorded
        self.sources += inner.sources
        self.names |= inner.names
