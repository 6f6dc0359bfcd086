"""Shallow copies of a model, which show it to a library as that library would have built it."""

from collections.abc import Callable

from torch import nn

from ckptcompat.engine.rules.loading import builtin_rules


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers inside it, whose segments the library's patterns do not expect."""
    while len(names := list(module._modules)) == 1 and names[0] in builtin_rules().sure_wrappers:
        module = module.get_submodule(names[0])
    return twin(module, type(module), unwrapped)


def twin(module: nn.Module, kind: type[nn.Module], of_child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """The module as another class and with other children. It is itself if neither differs."""
    children = {name: x if x is None else of_child(x) for name, x in module._modules.items()}
    if kind is type(module) and all(x is module._modules[name] for name, x in children.items()):
        return module
    other = object.__new__(kind)
    vars(other).update(vars(module), _modules=children)
    return other
