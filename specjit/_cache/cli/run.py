"""`specjit run`: runs a program as `python` would, as the first process of a job.

Nothing here imports JAX, which reads its environment variables when it is imported.
"""

import argparse
import atexit
import builtins
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from specjit._cache.run import job

SUMMARY = "run a program, storing and explaining every jax.jit in it"


def _parser() -> argparse.ArgumentParser:
    usage = "specjit run [--report FILE] (SCRIPT | -m MODULE) [ARG ...]"
    parser = argparse.ArgumentParser("specjit run", usage, SUMMARY, allow_abbrev=False)
    parser.add_argument("--report", metavar="FILE", help="write an HTML report at exit")
    parser.add_argument(
        "-m", dest="module", metavar="MODULE", help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs="?", help="a file, or a folder or zip with a __main__.py")
    return parser


def _own_count(argv: Sequence[str]) -> int:
    """All that follows the script or the module is the program's, whatever it looks like."""
    position = 0
    while position < len(argv) and argv[position].startswith("-"):
        option = argv[position]
        position += 1 + (option in ("-m", "--report"))
        if option.startswith("-m"):
            return position
    return position + 1


def _write_report(path: str, process: int) -> None:
    def write() -> None:
        from specjit._ground.observe import report

        report.write(job.spans(), Path(path))
        print(f"specjit: the report is in {path}", file=sys.stderr)

    if process == os.getpid():
        job.attempt("no report", write)


def _hide_our_frames() -> None:
    """Python itself then prints the exception, and picks the exit code or the signal."""
    hook = sys.excepthook

    def shortened(
        cls: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        first = frames
        while frames is not None:
            if frames.tb_frame.f_code is _execute.__code__:
                first = frames.tb_next
            frames = frames.tb_next
        sys.excepthook = hook
        hook(cls, error.with_traceback(first), first)

    sys.excepthook = shortened


def _put_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[:1] = [folder]


def _execute(script: str | None, module: str | None) -> None:
    # It stays `__main__` to the end, for pickles and exit handlers. `runpy.run_path` takes it away.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):  # Later ones compute it when it is asked for.
        vars(main).update(__annotations__={})
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if script is None:
        _put_first(os.getcwd())
        run_module(module)
        return
    path = os.path.abspath(script)
    if pkgutil.get_importer(path):
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        run_module("__main__", alter_argv=False)
        return
    _put_first(os.path.dirname(os.path.realpath(script)))
    with io.open_code(path) as file:
        source = file.read()
    is_compiled = path.endswith(".pyc") or source.startswith(importlib.util.MAGIC_NUMBER)
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    code: Any = (
        loader.get_code("__main__")
        if is_compiled
        else compile(source, path, "exec", dont_inherit=True)
    )
    exec(code, vars(main))


def main(argv: Sequence[str]) -> int:
    parser, count = _parser(), _own_count(argv)
    options = parser.parse_args(argv[:count])
    if not (options.script or options.module):
        parser.error("give a script, or -m and a module")
    if options.script and not os.path.exists(options.script):
        parser.error(f"there is no file {options.script}")
    if options.report and (os.path.isdir(options.report) or options.report.endswith(".py")):
        parser.error(f"--report takes the HTML file to write, not {options.report}")
    job.start()
    if options.report:
        report = os.path.abspath(os.path.expanduser(options.report))
        atexit.register(_write_report, report, os.getpid())
    atexit.register(job.print_summary, os.getpid())
    sys.argv[:] = [options.script or "-m", *argv[count:]]
    try:
        _execute(options.script, options.module)
    except SystemExit:
        raise
    except BaseException:
        _hide_our_frames()
        raise
    return 0
