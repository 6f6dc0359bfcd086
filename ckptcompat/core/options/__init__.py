"""Every option, declared once. The library's signatures, the command line, the manifest and the docs follow.

`groups` lists the options, `kinds` says what values they take, and `declaration` is what makes that work.
"""

from ckptcompat.core.options import groups
from ckptcompat.core.options.declaration import spell

__all__ = ["groups", "spell"]
