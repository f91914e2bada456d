"""The account of a model's settings: one that would change an answer is honoured, or the build is refused."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from opcarve.errors import InputError, listed


class _RefusalError(InputError):
    """Names every cause that the audit has."""


class Audit:
    """Collects every cause for refusing a task, so that one message names them all."""

    def __init__(self, label: str, ignore: Iterable[str] = ()) -> None:
        self._label = label
        self._asked_to_ignore = dict.fromkeys(ignore)
        self._unhonoured: dict[str, str] = {}
        self._obstacles: list[str] = []

    def unhonoured(self, name: str, description: str) -> None:
        """Note something that would change an answer and that the task can go on without, given `--ignore name`."""
        self._unhonoured.setdefault(name, description)

    def unhonoured_value(self, name: str, value: Any, file: str) -> None:
        self.unhonoured(name, f"{name}={value!r:.60} in {file}")

    def obstacle(self, description: str, remedy: str) -> None:
        """Note a cause for refusal that `--ignore` cannot lift."""
        if (line := f"{description}; {remedy}") not in self._obstacles:
            self._obstacles.append(line)

    def ignores(self, name: str) -> bool:
        return name in self._asked_to_ignore

    @property
    def ignored(self) -> tuple[str, ...]:
        """The settings that the model has and the user chose to go on without."""
        return tuple(name for name in self._unhonoured if self.ignores(name))

    @property
    def refuses(self) -> bool:
        return bool(self._obstacles) or not all(map(self.ignores, self._unhonoured))

    def settle(self) -> None:
        """Raise if there is any cause for refusal so far."""
        if not self.refuses:
            return
        refused = {name: description for name, description in self._unhonoured.items() if not self.ignores(name)}
        lines = [*self._obstacles, *(f"{description} is not honoured" for description in refused.values())]
        message = f"the task would not give the answers of {self._label}:" + "".join(f"\n  {line}" for line in lines)
        if refused:
            flags = " ".join(f"--ignore {name}" for name in refused)
            message += f"\nto go on without, and get other answers, give the build {flags}"
        raise _RefusalError(message)

    @contextmanager
    def naming_all(self) -> Iterator[None]:
        """If the work inside is refused for any other cause, name the ones noted so far along with it."""
        try:
            yield
        except InputError as error:
            if self.refuses and not isinstance(error, _RefusalError):
                self._obstacles.append(str(error))
                self.settle()
            raise

    def close(self) -> None:
        """Settle for the last time. By now a name in `--ignore` that matched nothing is known to be a mistake."""
        self.settle()
        if unused := [name for name in self._asked_to_ignore if name not in self._unhonoured]:
            raise InputError(
                f"--ignore names {listed(unused)}, and {self._label} has no such setting that the task can go without; "
                "correct the name, or leave it out"
            )


def attributes_read(reader: type, holder: str) -> set[str]:
    """The attributes that the source of `reader` and its bases reads from a variable called `holder`.

    This tells a setting that the reference reads and we do not know from a key that nothing reads. The source is that
    of the installed release, so a setting that a later one adds is found too.
    """
    pattern = re.compile(rf"""\b{holder}\.(\w+)|attr\(\s*(?:self\.)?{holder},\s*["'](\w+)["']""")
    names: set[str] = set()
    for base in reader.__mro__:
        with suppress(TypeError, OSError):  # Built-in classes have no source.
            names.update(dotted or quoted for dotted, quoted in pattern.findall(_source_of(base)))
    return names


@cache
def _source_of(reader: type) -> str:
    """The methods one by one, because `inspect.getsource` of a class parses its whole module."""
    members = (getattr(member, "fget", member) for member in vars(reader).values())
    functions = (inspect.unwrap(member) for member in members if callable(member) or isinstance(member, classmethod))
    return "\n".join(inspect.getsource(function) for function in functions if inspect.isfunction(function))
