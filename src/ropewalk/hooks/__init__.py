"""Every patch of another library's classes, so that its saving and loading keep an extension.

`import ropewalk` imports this, so it must stay light: each patch waits until its library is imported, and imports
`ropewalk.hf`, which does the work, only when it meets an extension.
"""

from ropewalk.hooks import peft, trainer, transformers
from ropewalk.hooks.wrapping import after_import

after_import("peft", peft.install)
after_import("transformers.trainer", trainer.install)
# Not with transformers itself: a program that only rotates may have a version that ropewalk does not support.
after_import("ropewalk.hf", transformers.install)
