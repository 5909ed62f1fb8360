"""What reaches the user: one error type, and notices through the `rlstats` logger."""

import logging
import operator
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

log = logging.getLogger("rlstats")
_LOGIN = r"(?<=://)[^\s/?#]*@"
_QUERY = r"(://[^\s?]*)\?[^\s=]*=\S*?(?=[.,:;)'\"]*(?:\s|$))"


def without_secrets(text: str) -> str:
    """A URL loses its login and its query, which may be a signature."""
    return re.sub(_QUERY, r"\1", re.sub(_LOGIN, "", text)) if "://" in text else text


def _keep_secrets(record: logging.LogRecord) -> bool:
    if (safe := without_secrets(text := record.getMessage())) != text:
        record.msg, record.args = safe, ()
    return True


log.addFilter(_keep_secrets)


class RlstatsError(ValueError):
    """Bad data or failed I/O. The message names the file, the field, the cause and the remedy."""

    exit_status = 1

    def __init__(self, *words: object) -> None:
        super().__init__(*(without_secrets(word) if isinstance(word, str) else word for word in words))


class UsageError(RlstatsError):
    """Options that make no sense, whatever the data."""

    exit_status = 2


def whole_number(value: Any, name: str) -> int:
    """An argument as a plain int, which NumPy's integers are not: JSON cannot hold them."""
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"`{name}` takes a whole number, not {value!r}.") from None


def import_extra(module: str, extra: str, purpose: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say how to install it. `package` is its name for pip, if that
    differs.
    """
    try:
        return import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise RlstatsError(
            f"{purpose} needs {package}, which did not import ({error}). Install it with: pip install "
            f"{package}  (or, in the rlstats checkout: pip install '.[{extra}]')"
        ) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known names that are closest to a wrong one."""
    from difflib import get_close_matches

    name, names = str(name), list(known)
    stem = name.strip("*?/").lower()
    near = get_close_matches(name, names, n=5) + [n for n in names if stem and stem in n.lower()]
    if near:
        return f"Did you mean {some(list(dict.fromkeys(near)))}?"
    return f"Choose from: {some(names, 24)}." if names else "There are none to choose from."


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message that has to stay short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


@contextmanager
def io_errors(action: str) -> Iterator[None]:
    """Report an operating-system failure as `cannot <action>`, with its remedy."""
    try:
        yield
    except OSError as error:
        if lacks_memory(error):
            raise MemoryError from error
        raise RlstatsError(f"cannot {action}: {explain_os_error(error)}") from error


def explain_os_error(error: OSError) -> str:
    import errno

    remedies = {
        errno.ENOSPC: "Free some space or write elsewhere.",
        errno.EDQUOT: "Free some of your quota or write elsewhere.",
        errno.EACCES: "Check the permissions.",
        errno.EPERM: "Check the permissions.",
        errno.EROFS: "Write to another folder.",
        errno.ENOENT: "Check the path.",
        errno.ENOTDIR: "Check the path.",
        errno.EISDIR: "Name a file.",
    }
    remedy = remedies.get(error.errno or 0, "Check the disk and try again.")
    return f"{error.strerror or error}. {remedy}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def lacks_memory(error: BaseException | None) -> bool:
    """Whether that is the root cause. The loader, threads and C libraries each have their words for it."""
    signs = ("cannot allocate memory", "failed to map segment", "can't start new thread", "allocation failed")
    for _ in range(20):  # Causes can run in a circle.
        if error is None:
            break
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    return False


def printable(text: object, *, lines: bool = False) -> str:
    """Names come from files, so control characters are shown instead of being obeyed."""
    kept = "\n" if lines else ""
    return "".join(
        c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in str(text)
    )
