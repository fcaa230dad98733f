"""`pytest --specjit`. pytest loads this for every suite, so it imports nothing until asked."""

from typing import Any

from specjit._cache.run import job


def pytest_addoption(parser: Any) -> None:
    text = "store every jax.jit that the tests make, so that later runs load them"
    parser.getgroup("specjit").addoption("--specjit", action="store_true", help=text)


def pytest_load_initial_conftests(early_config: Any) -> None:
    # A worker of pytest-xdist has joined the job as it started.
    if early_config.known_args_namespace.specjit and not job.is_member:
        job.start()


def pytest_terminal_summary(terminalreporter: Any, config: Any) -> None:
    if config.getoption("specjit") and (spans := job.spans()):
        from specjit._ground.observe import costs

        terminalreporter.write_line(costs.summary(spans))
