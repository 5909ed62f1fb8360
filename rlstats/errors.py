"""The errors and the notices (through the `rlstats` logger) that reach the user, and help to word them."""

import errno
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

# Messages are written with the flags of the command line, and a Python caller is told their keywords.
FLAGS = {
    "keys": ("-k", "--key"),
    "output": ("-o", "--output"),
    "roles": ("--role",),
    "offsets": ("--offset",),
    "fields": ("--field",),
    "state_keys": ("--state-key",),
    "trainer": ("--from",),
    "center": ("--no-center",),
    "scale": ("--no-scale",),
}
"""The flags that are more than the keyword with dashes."""
_KEYWORDS = {flag: keyword for keyword, flags in FLAGS.items() for flag in flags} | {"-q": "quantiles"}
_ONLY_IN_A_SHELL = ("--help", "--json", "--mpi", "--no-mpi", "--plot")
_FLAG = r"(?<![^\s(`])(--[a-z][a-z-]*[a-z]|-[koq])(?![\w/-]|\.\w)"
_SHELL_COMMAND = r"(?:`|^\s*|: )rlstats [a-z]+\b[^`\n]*"
_ABOUT_KEYWORDS = r"\sIn Python, -[\w-]+ is the keyword \w+=(?:False)?(?:, -[\w-]+ is \w+=(?:False)?)*\."

on_command_line = False
"""The command sets this, so that its messages say nothing of keywords."""


def flags_of(keyword: str) -> tuple[str, ...]:
    return FLAGS.get(keyword, (f"--{keyword.replace('_', '-')}",))


def option_name(keyword: str) -> str:
    """Return an option's name as the caller writes it."""
    return flags_of(keyword)[-1] if on_command_line else f"`{keyword}`"


def without_keywords(text: str) -> str:
    return re.sub(_ABOUT_KEYWORDS, "", text)


def with_keywords(text: str) -> str:
    """End a message with the keywords of the flags that it names outside whole shell commands."""
    text = without_keywords(text)  # It may quote another message.
    found = re.findall(_FLAG, re.sub(_SHELL_COMMAND, "", text, flags=re.MULTILINE))
    pairs = [
        f"{flag} is {_KEYWORDS.get(flag, flag[2:].replace('-', '_'))}={'False' * flag.startswith('--no-')}"
        for flag in dict.fromkeys(found)
        if flag not in _ONLY_IN_A_SHELL
    ]
    if on_command_line or not pairs:
        return text
    gap = " " if text.endswith((".", "?")) and "\n" not in text else "\n"
    return f"{text}{gap}In Python, {', '.join(pairs).replace(' is ', ' is the keyword ', 1)}."


def without_secrets(text: str) -> str:
    """Take the login out of each URL, and the query too, since that may be a signature."""
    return re.sub(_QUERY, r"\1", re.sub(_LOGIN, "", text)) if "://" in text else text


def _for_the_user(text: str) -> str:
    return with_keywords(without_secrets(text))


def _reword(record: logging.LogRecord) -> bool:
    if (reworded := _for_the_user(text := record.getMessage())) != text:
        record.msg, record.args = reworded, ()
    return True


log.addFilter(_reword)


class RlstatsError(ValueError):
    """Bad data or failed I/O. The message names the file, the field, the cause and the remedy."""

    exit_status = 1

    def __init__(self, *words: object) -> None:
        super().__init__(*(_for_the_user(word) if isinstance(word, str) else word for word in words))


class UsageError(RlstatsError):
    """Options that make no sense, whatever the data."""

    exit_status = 2


def whole_number(value: Any, name: str) -> int:
    """Return an argument as a plain int, since JSON cannot hold NumPy's integers."""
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
    """Return a sentence that offers the known names that are closest to a wrong one."""
    from difflib import get_close_matches

    name, names = str(name), list(known)
    stem = name.strip("*?/").lower()
    near = get_close_matches(name, names, n=5) + [n for n in names if stem and stem in n.lower()]
    if near:
        return f"Did you mean {some(list(dict.fromkeys(near)))}?"
    return f"Choose from: {some(names, 24)}." if names else "There are none to choose from."


def some(items: Iterable[object], most: int = 8) -> str:
    """Return the first few items as text, for a message that has to stay short."""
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
    remedies = {
        errno.ENOSPC: "Free some space or write elsewhere.",
        errno.EDQUOT: "Free some of your quota or write elsewhere.",
        errno.EACCES: "Check the permissions.",
        errno.EPERM: "Check the permissions.",
        errno.EROFS: "Write to another folder.",
        errno.ENOENT: "Check the path.",
        errno.ENOTDIR: "Check the path.",
        errno.EISDIR: "Name a file.",
        errno.EMFILE: "Raise the limit with `ulimit -n`.",
    }
    remedy = remedies.get(error.errno or 0, "Check the disk and try again.")
    return f"{error.strerror or error}. {remedy}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def lacks_memory(error: BaseException | None) -> bool:
    """Return whether a lack of memory caused an error. Threads and C libraries each word it differently."""
    signs = ("cannot allocate memory", "failed to map segment", "can't start new thread", "allocation failed")
    for _ in range(20):  # Causes can run in a circle.
        if error is None:
            break
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    return False


def printable(text: object, *, lines: bool = False) -> str:
    """Escape control characters, so that a name from a file cannot give orders to the terminal."""
    kept = "\n" if lines else ""
    return "".join(
        c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in str(text)
    )
