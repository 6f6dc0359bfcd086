"""What planning and loading do besides applying rules. Reports name these like rules, by their ids."""

from ckptcompat.core.conversions import Conversion as Step
from ckptcompat.core.reports import Grade

# By the library that is asked. Unlike the other steps, `skip_rules` turns these off.
LIBRARIES = {
    name: Step(f"library/{name}", Grade.EXACT, f"A model of {name} gets that library's own conversions")
    for name in ("transformers", "timm", "diffusers", "peft")
}
LIBRARY_IDS = frozenset(step.id for step in LIBRARIES.values())

ALL = (
    *LIBRARIES.values(),
    DROP := Step("option/drop", Grade.LOSSY, "Keys are left out, as asked"),
    RENAME := Step("option/rename", Grade.EXACT, "Keys and layers get other names, as asked"),
    ALLOW_MISSING := Step(
        "option/allow-missing",
        Grade.UNDECIDED,
        "A pattern of keys that may be missing is flagged if it matches none",
    ),
    LEFT_OUT := Step(
        "fit/left-out",
        Grade.UNDECIDED,
        "Weights that a partial load leaves out are flagged if they have a home",
    ),
    SEARCH := Step("fit/search", Grade.EXACT, "Keys are paired and turned so that the reference matches"),
    TIE := Step("fit/tie", Grade.EXACT, "A key that the model ties to another gets that one's tensor"),
    CONFIG := Step(
        "model/config", Grade.ASSUMED, "What a config leaves open, or is not followed in, is named"
    ),
    IDLE := Step(
        "model/idle-key",
        Grade.ASSUMED,
        "A key that the file lacks and the eval output ignores stays as built",
    ),
    ORDER := Step("optimizer/order", Grade.ASSUMED, "Optimizer state follows parameters that change places"),
    RESET := Step(
        "optimizer/reset", Grade.LOSSY, "Optimizer state that cannot follow its parameter is named"
    ),
    OWNER := Step("optimizer/owner", Grade.ASSUMED, "A state that may be another model's is flagged"),
    CLASS := Step(
        "optimizer/class", Grade.ASSUMED, "A state that may be another class's goes into the class given"
    ),
    KERNEL := Step(
        "optimizer/kernel", Grade.ASSUMED, "A live optimizer keeps its own fused, foreach and capturable"
    ),
    SETTINGS := Step(
        "optimizer/settings", Grade.ASSUMED, "A live optimizer keeps the settings that a file lacks"
    ),
    RATE := Step(
        "optimizer/rate", Grade.UNDECIDED, "A scheduler that is resumed without its optimizer is flagged"
    ),
    SCALER := Step("optimizer/scaler", Grade.ASSUMED, "The empty state of a disabled GradScaler is skipped"),
    OBJECT := Step(
        "load/object", Grade.LOSSY, "A live object keeps its own value where the saved one cannot be rebuilt"
    ),
    STAND_IN := Step(
        "load/stand-in",
        Grade.LOSSY,
        "A class or function that is not trusted comes back as an inert stand-in",
    ),
    DEVICE := Step("load/device", Grade.ASSUMED, "Tensors whose device this machine lacks come to the CPU"),
    ATTRIBUTE := Step(
        "load/attribute", Grade.EXACT, "A pickled model's plain tensors go to the model's attributes"
    ),
    MOVED_ATTRIBUTE := Step(
        "load/moved-attribute", Grade.EXACT, "A plain tensor fills a buffer of its name, and the reverse"
    ),
    LOST_ATTRIBUTE := Step(
        "load/lost-attribute", Grade.LOSSY, "Plain tensors that have no place in the model are named"
    ),
    SETTING := Step(
        "load/setting", Grade.UNDECIDED, "Layers that differ from those of a pickled model are flagged"
    ),
    LIBRARY_CLASSES := Step(
        "model/library-classes", Grade.ASSUMED, "A pickled model gets the classes of the installed library"
    ),
    RECOGNISED := Step(
        "model/recognised", Grade.ASSUMED, "A torchvision classifier is recognised by its keys and shapes"
    ),
    CAST := Step("load/cast", Grade.LOSSY, "Loading casts to the model's dtype, and refuses an overflow"),
    META := Step("load/meta", Grade.UNDECIDED, "Meta tensors that the file cannot fill are named"),
)
