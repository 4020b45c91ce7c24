"""Importing and compiling on first use, safe from signals and forks.

A library that is interrupted as it loads stays broken, and a child that is forked meanwhile
inherits locks that nobody will release.
"""

import gc
import os
import sys
import textwrap
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

Result = TypeVar("Result")

_loading = threading.RLock()


def _unlock_cached_properties() -> None:
    """Python 3.11 gives each one a lock for all instances, which another thread's job may hold."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gpukmeans.")]
    classes = {value for m in modules for value in vars(m).values() if isinstance(value, type)}
    for member in (member for owner in classes for member in vars(owner).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_unlock_cached_properties)


class LoadError(RuntimeError):
    """A library did not import, or a kernel did not compile."""


def shielded(load: Callable[..., Result], *arguments: Any) -> Result:
    """Call `load`, raising `LoadError` if it fails. Ctrl-C ends only the wait, and forks wait."""
    outcome: Future[Result] = Future()

    def work() -> None:
        with _loading:
            # The garbage collector would take a third of an import, and an eighth of a compilation.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                outcome.set_result(load(*arguments))
            except BaseException as error:
                outcome.set_exception(error)
            if was_collecting:
                gc.enable()

    # Signal handlers run on the main thread alone.
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        work()
    else:
        try:
            threading.Thread(target=work, name="gpukmeans-loader").start()
        except RuntimeError:  # at exit, or out of threads
            work()
    error = outcome.exception()
    if isinstance(error, Exception):
        raise LoadError(textwrap.shorten(f"{type(error).__name__}: {error}", 350)) from error
    return outcome.result()


@cache
def preload(module: str) -> ModuleType:
    """The first import of a heavy module."""
    return shielded(import_module, module)
