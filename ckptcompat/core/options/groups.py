"""The options, in the groups in which they travel. To add one, add a field here."""

import re

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import kinds
from ckptcompat.core.options.declaration import Options, spell

DEFAULT_TIMEOUT = 600.0
FORMS = "hook", "parametrized", "plain"


class OwnRules(Options):
    """The option of every call that reads rules."""

    rules: kinds.LocalPaths = kinds.LocalPaths("A rule file of your own, or a folder of them.")


class RuleOptions(OwnRules):
    """What steers the rules. Every call that migrates takes these."""

    apply: kinds.Texts = kinds.Texts(
        "Apply a rule that would be left undecided, everywhere or in one layer.", metavar="RULE[:LAYER]"
    )
    skip_rules: kinds.Texts = kinds.Texts("Turn a rule off.", "--skip-rule", metavar="RULE")
    rename: kinds.Renames = kinds.Renames("Rename a key or a layer of the file.")
    drop: kinds.Texts = kinds.Texts("Leave out these keys of the file.", metavar="PATTERN")
    allow_missing: kinds.Texts = kinds.Texts(
        "Let these keys of the model stay as they were built.", metavar="PATTERN"
    )


class SelectOptions(Options):
    """For calls that work on one state dict of a file."""

    select: kinds.Selection = kinds.Selection(
        "The dotted path of the state dict to use, if there are several. In an archive, it starts "
        "with the name of a member."
    )


class FormOptions(Options):
    """For calls that can migrate without a model."""

    form: kinds.Choice = kinds.Choice(
        "Without a model, convert weight norm, spectral norm and pruning to hook, parametrized or plain.",
        choices=FORMS,
        metavar="FORM",
    )


class StrictOptions(Options):
    """For calls that load into a model."""

    strict: kinds.Flag = kinds.Flag(
        "If false, allow missing and unexpected keys, but not a wrong shape or a load of nothing.",
        default=True,
    )


class LoadOptions(RuleOptions, FormOptions, StrictOptions):
    """The options of `load`."""

    to: kinds.OptionalRelease = kinds.OptionalRelease(
        "The release to migrate to; by default the installed one."
    )


class ResumeOptions(RuleOptions, SelectOptions, StrictOptions):
    """The options of `load_state_dict`."""

    select_optimizer: kinds.Selection = kinds.Selection("The path of the optimizer's state, if several fit.")
    select_scheduler: kinds.Selection = kinds.Selection("The path of the scheduler's state, if several fit.")


class OverwriteOptions(Options):
    """For calls that write a file."""

    overwrite: kinds.Flag = kinds.Flag("Replace the output if it exists.", "--force")


class ModelOptions(SelectOptions):
    """How a model is built and run."""

    model_args: kinds.Keywords = kinds.Keywords(
        "Arguments for the model's factory, each by its name.", "--model-arg"
    )
    classes: kinds.Classes = kinds.Classes(
        "Trust this class in a pickled model: package.module:Class or path/to/file.py:Class.", "--class"
    )
    method: kinds.Text = kinds.Text("Run the model by this method, in place of forward.", metavar="NAME")
    inputs: kinds.Inputs = kinds.Inputs(
        "An argument of the model, such as 5x3x8x8, mask=5x12:bool, None or +3; or a file or "
        "file.py:function. By default they are worked out.",
        "--input",
    )
    timeout: kinds.Seconds = kinds.Seconds("How long the model may take in all.", default=DEFAULT_TIMEOUT)


class CheckOptions(ModelOptions):
    """What the checks of a verification need to know."""

    reference: kinds.Location = kinds.Location(
        "An input, and what the original computed from it.", metavar="FILE.npz"
    )
    rtol: kinds.Tolerance = kinds.Tolerance("Relative tolerance against the reference; by default per dtype.")
    atol: kinds.Tolerance = kinds.Tolerance("Absolute tolerance against the reference; by default per dtype.")
    batch_dim: kinds.Whole = kinds.Whole("The dimension that is split among replicas.")
    loss: kinds.Function = kinds.Function("A function of the output; by default a random projection.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rtol", "atol"):
            if self.reference is None and getattr(self, name) is not None:
                cause = f"{spell(name)} is a tolerance against a reference"
                raise UsageError(cause, f"Add {spell('reference')}.", option=name)
        if self.reference is not None and self.inputs is not None:
            next_step = f"Give either {spell('inputs')} or {spell('reference')}."
            raise UsageError("a reference brings its own input", next_step, option="inputs")


class VerifyOptions(CheckOptions, RuleOptions):
    """The options of `verify`, which are also the keys of a zoo's manifest."""

    devices: kinds.Devices = kinds.Devices("Where replicas run: auto, cpu (none), sim:N, or cuda:0,cuda:1.")
    ddp: kinds.OptionalWhole = kinds.OptionalWhole(
        "Also train in N DistributedDataParallel processes.", least=2
    )
    require_gpus: kinds.Whole = kinds.Whole("Give no verdict unless there are N real GPUs.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.require_gpus and not (self.devices == "auto" or self.gpus):
            cause, next_step = (
                f"{spell(devices=self.devices)} uses no real GPU",
                f"Leave it or {spell('require_gpus')} out.",
            )
            raise UsageError(cause, next_step, option="require_gpus")

    @property
    def gpus(self) -> list[int]:
        """The real GPUs that were named. A single one holds two replicas."""
        named = [int(index) for index in re.findall(r"cuda:(\d+)", self.devices)]
        return named * 2 if len(named) == 1 else named

    @property
    def gpus_needed(self) -> int:
        """How many real GPUs the machine must have."""
        return max(self.require_gpus, max(self.gpus, default=-1) + 1)


class OutputOptions(OverwriteOptions):
    """What `migrate` writes, and where."""

    in_place: kinds.Flag = kinds.Flag("Replace the input, and keep it as old.pth.bak.")
    dry_run: kinds.Flag = kinds.Flag("Report the changes and write nothing.")
    extract: kinds.Flag = kinds.Flag("Write only the selected weights.")
    dtype: kinds.FloatType = kinds.FloatType("Cast the weights: float16, bfloat16, float32 or float64.")
    max_shard_size: kinds.Size = kinds.Size("Split a .safetensors output into shards, such as 5GB.")
    format: kinds.Choice = kinds.Choice(
        "dcp writes a folder for torch.distributed.checkpoint. By default the output's name decides.",
        choices=("dcp",),
        metavar="FORMAT",
    )
    adapter: kinds.FolderOrAddress = kinds.FolderOrAddress(
        "Merge the LoRA adapter that PEFT saved in this folder, or at this address, into the weights.",
        metavar="DIR",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("in_place", "max_shard_size") if self.format else ():
            if getattr(self, name):
                cause = f"{spell(format=self.format)} writes a folder of its own layout"
                raise UsageError(cause, f"Leave out {spell(name)}.")
        if self.in_place and self.adapter:
            cause = f"with {spell('in_place')}, a second run would merge the adapter twice"
            raise UsageError(cause, f"Leave it out, and name an output with {spell('destination')}.")
        if self.in_place and self.max_shard_size:
            raise UsageError(f"{spell('in_place')} writes one file", f"Leave out {spell('max_shard_size')}.")


class MigrateOptions(CheckOptions, OutputOptions, FormOptions, RuleOptions):
    """The options that `migrate` and `migrate_all` share."""

    to: kinds.Release = kinds.Release("A release (1.13, 2.0.1) or a series (2.x).", default="2.x")
    model: kinds.Function = kinds.Function(
        "The target model: package.module:factory or path/to/file.py:factory."
    )
    verify: kinds.Flag = kinds.Flag("Keep the output only if it passes verification with the model.")
    search: kinds.Flag = kinds.Flag(
        "Try the open pairings and transposes, and keep the one whose outputs match the reference."
    )
    # Unlike in `verify`, None is the default limit. Both meanings are released.
    timeout: kinds.Seconds = kinds.Seconds(
        f"How long verifying, or searching, may take; by default {DEFAULT_TIMEOUT:g}."
    )

    def __post_init__(self) -> None:
        is_built = hasattr(self.model, "state_dict") and not isinstance(self.model, type)
        if self.model_args and (self.model is None or is_built):
            raise UsageError(f"{spell('model_args')} is for a factory", f"Give one with {spell('model')}.")
        for name in ("model", "reference") if self.search else ():
            if getattr(self, name) is None:
                raise UsageError(f"{spell('search')} needs a {name}", f"Add {spell(name)}.")
        if not self.verify:
            for name in ("inputs", "loss", *(() if self.search else ("reference", "rtol", "atol"))):
                if getattr(self, name) is not None:
                    raise UsageError(f"{spell(name)} is only used to verify", f"Add {spell(verify=True)}.")
        elif self.model is None:
            raise UsageError(f"{spell('verify')} needs a model to run", f"Add {spell('model')}.")
        elif self.dry_run:
            cause = f"{spell('verify')} checks the written file"
            raise UsageError(cause, "To write nothing, run ckptcompat's `verify` by itself.")
        super().__post_init__()


class Destination(Options, kw_only=False):
    """Where `migrate` writes. It can be given by position."""

    destination: kinds.Location = kinds.Location(
        "By default old.migrated.pth; x.safetensors picks that format. For many checkpoints, a folder.",
        "-o",
        "--output",
        metavar="OUT",
    )


class RecordOptions(ModelOptions, RuleOptions, OverwriteOptions):
    """The options of `record`."""

    python: kinds.Command = kinds.Command(
        "An interpreter that has the old torch, or a command that starts one; by default this one.",
        metavar="OLD_PYTHON",
    )


class InspectOptions(Options):
    """The options of `inspect`."""

    check_data: kinds.Flag = kinds.Flag("Read every tensor, to check CRCs and look for NaN.")


class PatchOptions(Options):
    """What `patch_torch` and `run` share."""

    allow_empty_load: kinds.Flag = kinds.Flag("Let load_state_dict(strict=False) load nothing at all.")


class RunOptions(PatchOptions):
    """The options of `run`."""

    module: kinds.Flag = kinds.Flag("The program is a module, as for python -m.", "-m")
    classes: kinds.Texts = kinds.Texts(
        "Also trust this class: package.module:Class or path/to/file.py:Class.", "--class", metavar="SPEC"
    )
