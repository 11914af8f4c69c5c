"""Which of the host's files an isolated task sees, as the mounts that bring that about.

A view is a rule for each of some paths, and the deepest rule above a file decides.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

from prorata_agent.supervisor.mounts import Kind, Step

_MOST_LINKS = 40


class View:
    def __init__(self, *, read_only: bool) -> None:
        """At first it is the host's own, or that with nothing writable."""
        self._rules = {"/": Step("read" if read_only else "write", "/", "/")}

    def copy(self) -> "View":
        view = View(read_only=False)
        view._rules = dict(self._rules)
        return view

    def show(self, path: str, *, writable: bool = False) -> None:
        """With the symbolic links that lead to it. What has been replaced or hidden stays so."""
        for step in steps_to(path, writable=writable):
            self._add(step)

    def replace(self, path: str, kind: Kind, source: str = "") -> None:
        if os.path.isdir(path):
            real = os.path.realpath(path)
            self._rules[real] = Step(kind, real, source)

    def hide(self, path: str) -> None:
        real = os.path.realpath(path)
        if os.path.isdir(real):
            self._add(Step("cover", real))
        elif os.path.exists(real):
            self._rules[real] = Step("read", real, os.devnull)

    def screen(self, directory: str, passes: Callable[[os.DirEntry[str]], bool]) -> None:
        """Show those of its present entries that pass, and none that is made or replaced later."""
        if directory == "/" or not self.shows(directory):
            return
        self._rules[directory] = Step("cover", directory)
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                with suppress(OSError):
                    if passes(entry):
                        self._rules.setdefault(entry.path, _as_it_is(entry))

    def clear_the_way(self, may_enter: Callable[[str], bool]) -> None:
        """Cover each directory that would bar the way to something shown, such as /root."""
        shown = (rule for rule in self._rules.values() if rule.kind != "link")
        for directory in sorted({above for rule in shown for above in _ancestors(rule.path)}):
            if directory != "/" and self.shows(directory) and not may_enter(directory):
                self._rules[directory] = Step("cover", directory)

    def shows(self, real_path: str) -> bool:
        return _is_the_hosts(self.rule_for(real_path))

    def rule_for(self, real_path: str) -> Step:
        while real_path not in self._rules:
            real_path = real_path.rpartition("/")[0] or "/"
        return self._rules[real_path]

    def steps(self) -> list[Step]:
        """Without the rules that change nothing."""
        root, *rules = (self._rules[path] for path in sorted(self._rules))
        steps = {root.path: root} if root.kind == "read" else {}
        on_the_way = {a for r in rules if _is_the_hosts(r) for a in _ancestors(r.path)}
        for rule in rules:
            above = self.rule_for(rule.path.rpartition("/")[0] or "/")
            if _is_the_hosts(above):
                needed = rule.kind != "link" and not (
                    _is_the_hosts(rule) and rule.kind == above.kind
                )
            elif rule.kind == "cover":
                needed = above.kind != "cover" and rule.path in on_the_way
            else:
                needed = rule.source != os.devnull
            if needed:
                steps |= _pins(above, rule.path)
                steps[rule.path] = rule
        return list(steps.values())

    def _add(self, step: Step) -> None:
        earlier = self._rules.get(step.path)
        if step.path != "/" and (earlier is None or _is_the_hosts(earlier)):
            self._rules[step.path] = step


def steps_to(path: str, *, writable: bool) -> list[Step]:
    """Those that make `path` lead where it does on the host."""
    real = os.path.realpath(path)
    links = _links_on_the_way(path) if real != path else ()
    return [*links, Step("write" if writable else "read", real, real)]


def is_public(entry: os.DirEntry[str]) -> bool:
    """Credentials are in dot files, or in files that their owner alone may read."""
    mode = entry.stat(follow_symlinks=False).st_mode
    return not entry.name.startswith(".") and bool(mode & (stat.S_IRGRP | stat.S_IROTH))


def _is_the_hosts(rule: Step) -> bool:
    return rule.kind in ("read", "write") and rule.source == rule.path


def _as_it_is(entry: os.DirEntry[str]) -> Step:
    if entry.is_symlink():
        return Step("link", entry.path, os.readlink(entry.path))
    return Step("read", entry.path, entry.path)


def _pins(above: Step, path: str) -> dict[str, Step]:
    """A mount point cannot be renamed, so nothing else can be put in the place of `path`."""
    if above.path == "/" or above.kind != "write" or not _is_the_hosts(above):
        return {}
    between = (a for a in _ancestors(path) if len(a) > len(above.path))
    return {directory: Step("write", directory, directory) for directory in sorted(between)}


@lru_cache(maxsize=1024)  # Most paths are in every task's view.
def _ancestors(path: str) -> tuple[str, ...]:
    above = path.rpartition("/")[0]
    return (above, *_ancestors(above)) if above else ()


def _links_on_the_way(path: str) -> Iterator[Step]:
    reached, ahead, followed = "/", path.split("/"), 0
    while ahead and followed < _MOST_LINKS:
        place = os.path.normpath(os.path.join(reached, ahead.pop(0)))
        if os.path.islink(place):
            target, followed = os.readlink(place), followed + 1
            yield Step("link", place, target)
            ahead[:0] = target.split("/")
            reached = "/" if target.startswith("/") else reached
        else:
            reached = place
