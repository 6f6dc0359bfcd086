"""`load_model`: the model that a checkpoint describes, built and loaded."""

from typing import TYPE_CHECKING

from ckptcompat.api.load import OnReport, _announce
from ckptcompat.api.signatures import public
from ckptcompat.core.options import kinds
from ckptcompat.core.options.groups import ModelOptions, RuleOptions, SelectOptions
from ckptcompat.formats.output.write import Progress
from ckptcompat.models.sources.factory import AUTO, Factory
from ckptcompat.pipeline.opening import Source, fetched

if TYPE_CHECKING:
    from torch import nn


class _Building(RuleOptions, SelectOptions):
    classes: kinds.Classes = kinds.Classes(ModelOptions.declared()["classes"].help, "--class")
    factory: Factory = AUTO
    model_args: kinds.Keywords = kinds.Keywords(
        "Values that override those of the config, or arguments for the factory.", "--model-arg"
    )
    on_report: OnReport | None = None
    progress: Progress | None = None


class LoadModelCall(_Building, kw_only=False):
    source: Source


@public(LoadModelCall)
def load_model(call: LoadModelCall) -> "nn.Module":
    """Build the model that `source` describes, and load it as `load_state_dict` would.

    It comes from a config beside the weights, from a pickled model, from weights that are recognised, or
    from `factory`, as in `verify`. A model that `source` describes is on the CPU, and any is in eval mode.
    `on_report` is given the `MigrationReport`, and `progress` the bytes of a download. Any change that is
    not exact raises a `MigrationWarning`. Random generators stay as they were.
    """
    from ckptcompat.models.sources.blueprint import Saved
    from ckptcompat.verification.whole_model import built_and_loaded

    saved = Saved(fetched(call.source, call.progress), call.select, call.classes)
    model, report = built_and_loaded(call.factory, saved, call.model_args, call)
    _announce(report, call.on_report)
    return model
