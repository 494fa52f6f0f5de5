"""Hooks on modules that stay out of copies and pickles, and that torch.compile never misses."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch.utils.hooks import RemovableHandle

_open: weakref.WeakSet[ModuleHooks] = weakref.WeakSet()
#: Whether it was steplog that told Dynamo to check for hooks.
_changed_config = False
#: An older Dynamo never checks torch's own layers for hooks, so there only `are_on` changes.
_MUST_STAY = torch.__version__ < "2.5"


class _WithoutOurs:
    """Stands as the `__reduce_ex__` of a module's dict of hooks, which `copy` and `pickle` call.

    The dict itself must stay, since the handles of other people's hooks refer to it.
    """

    def __init__(self, hooks: dict[int, Any]) -> None:
        self._hooks = hooks
        #: Ours by key, whether or not they are in. Through this, a model keeps its watch alive.
        self.ours: dict[int, Callable[..., None]] = {}

    def __call__(self, protocol: int) -> Any:
        others = OrderedDict(item for item in self._hooks.items() if item[0] not in self.ours)
        return others.__reduce_ex__(protocol)


class ModuleHooks:
    """A watch's hooks, which are only in place during the steps that it measures.

    By default a graph that was compiled without hooks is used whatever hooks come later, also for
    another block of the same class. So while any watch is open, Dynamo is told to check for them,
    and what it has compiled without such checks is compiled again.
    """

    def __init__(self) -> None:
        global _changed_config
        #: The same for all modules, so that their hooks look alike to Dynamo. A dict may need two.
        self._keys = [RemovableHandle(OrderedDict()).id for _ in range(2)]
        self._listed: list[tuple[Any, int, Callable[..., None]]] = []
        #: A hook that is called while this is false must do nothing.
        self.are_on = False
        _open.add(self)
        if torch._dynamo.config.skip_nnmodule_hook_guards:
            torch._dynamo.config.skip_nnmodule_hook_guards, _changed_config = False, True
            torch._dynamo.reset_code_caches()

    def add(self, hooks: Any, hook: Callable[..., None]) -> None:
        """`hooks` is a module's `_forward_hooks` or `_forward_pre_hooks`."""
        ours = vars(hooks).setdefault("__reduce_ex__", _WithoutOurs(hooks)).ours
        key = next(key for key in self._keys if key not in ours)
        ours[key] = hook
        self._listed.append((hooks, key, hook))
        if self.are_on or _MUST_STAY:
            hooks[key] = hook

    def switch(self, on: bool) -> None:
        if on != self.are_on:
            self.are_on = on
            for hooks, key, hook in self._listed:
                if on or _MUST_STAY:
                    hooks[key] = hook
                else:
                    hooks.pop(key, None)

    def go_last(self) -> None:
        """Another hook may replace a layer's output, and the next layer gets the replacement."""
        for hooks, key, _ in self._listed:
            if len(hooks) > 1 and key in hooks:
                hooks.move_to_end(key)

    def close(self) -> None:
        global _changed_config
        self.are_on = False
        while self._listed:
            hooks, key, _ = self._listed.pop()
            hooks.pop(key, None)
            del hooks.__reduce_ex__.ours[key]
            if not hooks.__reduce_ex__.ours:
                del hooks.__reduce_ex__
        _open.discard(self)
        if _changed_config and not _open:
            torch._dynamo.config.skip_nnmodule_hook_guards, _changed_config = True, False
