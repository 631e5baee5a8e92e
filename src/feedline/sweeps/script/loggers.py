"""Sending what a trial logs to the files and streams that the script has configured."""

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from feedline.common.usercode import is_users


class _Handler(NamedTuple):
    file: str | None
    """With None, it writes to the terminal."""
    level: int
    formatter: logging.Formatter | None


class LoggerSettings(NamedTuple):
    name: str
    level: int
    propagate: bool
    handlers: list[_Handler]


def read_loggers() -> list[LoggerSettings]:
    """Return the settings of the root logger and the user's own, with their plain handlers."""
    named = list(logging.root.manager.loggerDict.values())
    own = [each for each in named if isinstance(each, logging.Logger) and _is_users(each.name)]
    return [
        LoggerSettings(each.name, each.level, each.propagate, _handlers_of(each))
        for each in (logging.root, *own)
    ]


def set_loggers(loggers: Iterable[LoggerSettings]) -> None:
    """Configure those that have no handler yet, as they would if a module's import added one."""
    for name, level, propagate, handlers in loggers:
        if (logger := logging.getLogger(name)).handlers:
            continue
        logger.setLevel(level)
        logger.propagate = propagate
        for file, handler_level, formatter in handlers:
            handler: logging.Handler = logging.StreamHandler()
            if file is not None and Path(file).parent.is_dir():  # Another node may lack it.
                handler = logging.FileHandler(file, encoding="utf-8", delay=True)
            handler.setLevel(handler_level)
            handler.setFormatter(formatter)
            logger.addHandler(handler)


def _is_users(name: str) -> bool:
    package = sys.modules.get(name.partition(".")[0])
    return package is None or is_users(package)


def _handlers_of(logger: logging.Logger) -> list[_Handler]:
    return [
        _Handler(
            getattr(each, "baseFilename", None),
            each.level,
            each.formatter if type(each.formatter) is logging.Formatter else None,
        )
        for each in logger.handlers
        if isinstance(each, logging.FileHandler) or type(each) is logging.StreamHandler
    ]
