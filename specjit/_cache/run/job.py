"""A job is a process and all its children. Each calls `enable` once it has imported JAX.

`specjit.pth` calls `join` as any Python starts that has our variable in its environment. Most of
those never import JAX, so this module imports the rest only when it is needed.
"""

import atexit
import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from specjit._ground.observe.costs import Span

VARIABLE = "SPECJIT_JOB"
"""It names the file in which the children tell the first process what they spent."""
_first_process: tuple[int, str] | None = None
is_member = False


class _AroundImportOfJax:
    _is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != "jax" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.import_module("importlib.util").find_spec(name)
        finally:
            self._is_searching = False

        def execute(module: object) -> None:
            del spec.loader.exec_module
            importlib.import_module("specjit._cache.run.collector").spare_imports()
            spec.loader.exec_module(module)
            sys.meta_path.remove(self)
            attempt("running without the cache", _enable)

        if spec:
            spec.loader.exec_module = execute
        return spec


def attempt(what: str, action: "Callable[[], object]") -> None:
    try:
        action()
    except Exception as error:
        print(f"specjit: {what}: {error}", file=sys.stderr)


def _enable() -> None:
    from specjit._cache.run import switch
    from specjit._ground.observe import timeline

    timeline.listeners.append(_tell_first_process)
    switch.enable()


def _spare_exit() -> None:
    if collector := sys.modules.get("specjit._cache.run.collector"):
        collector.spare_exit()


def join() -> None:
    global is_member
    if not is_member:
        is_member = True
        atexit.register(_spare_exit)  # The first handler runs last.
        if "jax" in sys.modules:
            attempt("running without the cache", _enable)
        else:
            sys.meta_path.insert(0, _AroundImportOfJax())


def start() -> None:
    """Make this process the first of a job."""
    global _first_process
    import tempfile

    from specjit._cache.run import collector

    collector.note_inherited_files()
    collector.spare_imports()
    join()
    try:
        descriptor, path = tempfile.mkstemp(prefix="specjit-")
        os.close(descriptor)
    except OSError:  # The children still store and load.
        path = ""
    _first_process, os.environ[VARIABLE] = (os.getpid(), path), path
    atexit.register(_remove_file)


def is_first_process() -> bool:
    return _first_process is not None and _first_process[0] == os.getpid()


def _childrens_file() -> str:
    """Empty unless this is the first process, and the file is there."""
    path = _first_process[1] if _first_process and is_first_process() else ""
    return path if os.path.exists(path) else ""


def _remove_file() -> None:
    if path := _childrens_file():
        os.unlink(path)


def _tell_first_process(news: object) -> None:
    """At once, since a pool ends its workers with a signal."""
    import pickle

    if not is_first_process():
        try:
            descriptor = os.open(os.environ.get(VARIABLE, ""), os.O_WRONLY | os.O_APPEND)
        except OSError:  # It has ended, or is on another machine.
            return
        with open(descriptor, "wb", buffering=0) as file:
            file.write(pickle.dumps(news))


def spans() -> "list[Span]":
    """This process's, and those of its children so far if it is the first."""
    import pickle

    from specjit._ground.observe import costs

    news = [*costs.spans.copy()]
    if path := _childrens_file():
        with open(path, "rb") as file:
            try:
                while True:
                    news.append(pickle.load(file))
            except (EOFError, pickle.UnpicklingError):  # A child may be writing the last one.
                pass
    return costs.merged(news)


def print_summary(process: int) -> None:
    from specjit._ground.observe import costs

    if process == os.getpid() and (found := spans()):
        try:
            sys.stderr.write(f"{costs.summary(found)}\n")
        except (AttributeError, OSError, ValueError):  # The stream may be closed, or None.
            return
