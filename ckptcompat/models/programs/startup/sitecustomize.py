"""Has an interpreter under `ckptcompat run` apply the patch as soon as its program has imported torch.

Not earlier, since the program may first set CUDA_VISIBLE_DEVICES. Any Python that the program starts reads
this file, so it keeps to Python 2.7, and does nothing in another environment.
"""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
VARIABLE = "CKPTCOMPAT_RUN"


class AfterTorch(object):
    """An import hook that leaves finding torch to the others."""

    def __init__(self, action):
        self.action, self.is_asking = action, False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.is_asking:
            return None
        from importlib.util import find_spec

        self.is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self.is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = Loader(spec.loader, self)
        return spec


class Loader(object):
    def __init__(self, loader, hook):
        self.loader, self.hook = loader, hook

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        if self.hook in sys.meta_path:
            sys.meta_path.remove(self.hook)
        self.hook.action()


def import_ckptcompat():
    """The very copy that started the program, wherever the program has pointed `sys.path` since."""
    from importlib.util import module_from_spec, spec_from_file_location

    if "ckptcompat" not in sys.modules:
        path = os.path.normpath(os.path.join(HERE, "..", "..", "..", "__init__.py"))
        spec = spec_from_file_location("ckptcompat", path)
        sys.modules["ckptcompat"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["ckptcompat"])


def arrange():
    import json

    settings = json.loads(os.environ[VARIABLE])
    if settings["prefix"] != sys.prefix:
        return
    # Under -m and -c, as in a spawned worker, the folder is that of the process above.
    script = os.path.realpath(sys.argv[0]) if sys.argv[0] not in ("", "-", "-c", "-m") else None
    if script:
        settings["folder"] = script if os.path.isdir(script) else os.path.dirname(script)
        os.environ[VARIABLE] = json.dumps(settings)

    def patch():
        import_ckptcompat()
        from ckptcompat.models.programs.inside import start

        start(settings["folder"], settings["classes"], settings["allow_empty_load"])

    if "torch" in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, AfterTorch(patch))


def give_way():
    """Leave `sys.path` as it would have been, and run the sitecustomize that this one hides."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != HERE]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    if VARIABLE in os.environ:
        arrange()
    give_way()
