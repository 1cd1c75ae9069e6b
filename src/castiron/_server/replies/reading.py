"""Parts a reply into its thought, its text and its calls, while it is being written."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from castiron._server.replies import markup
from castiron._server.replies.calls import Call, Tools
from castiron._server.replies.probing import ReplyFormat


class Thought(NamedTuple):
    text: str


def read_reply(
    pieces: Iterable[str],
    form: ReplyFormat,
    tools: Tools,
    is_thinking: bool,
    must_call: bool = False,
) -> Iterator[Thought | str | Call]:
    """With `is_thinking`, the prompt has opened a thought. What is no whole call stays text."""
    text = _Text(pieces)
    if is_thinking or (form.thought_opening and text.skip(form.thought_opening)):
        text.skip_space()
        yield from map(Thought, text.until(form.thought_closing))
        text.skip(form.thought_closing)
        text.skip_space()
    lacks_opening = form.text_opening and not text.skip(form.text_opening)
    if not (tools and form.calls):
        yield from text.rest()
        return
    if not lacks_opening:
        yield from text.until(markup.trigger(form.calls.opening))
    calls, rest = form.calls.read("".join(text.rest()), tools)
    if calls:  # where text has an opening, what comes without one is the calls' own markup
        rest = "" if lacks_opening or must_call else rest.rstrip()
    yield from filter(None, [rest, *calls])


class _Text:
    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces, self._held = iter(pieces), ""

    def skip(self, wanted: str) -> bool:
        """Passes over that markup, if it comes next."""
        while (end := markup.end_of(wanted, self._held, 0)) is None:
            if not (markup.may_begin(wanted, self._held) and self._read()):
                return False
        self._held = self._held[end:]
        return True

    def skip_space(self) -> None:
        while not self._held.strip() and self._read():
            pass
        self._held = self._held.lstrip()

    def until(self, wanted: str) -> Iterator[str]:
        """What comes before that markup and the space in front of it."""
        pattern = re.compile(markup.pattern(wanted))
        while not (found := pattern.search(self._held)):
            places = range(len(self._held) + 1)
            starts = (x for x in places if markup.may_begin(wanted, self._held[x:]))
            yield from self._take(next(starts))
            if not self._read():
                yield from self.rest()
                return
        yield from self._take(len(self._held[: found.start()].rstrip()))

    def rest(self) -> Iterator[str]:
        yield from self._take(len(self._held))
        yield from self._pieces

    def _take(self, count: int) -> list[str]:
        taken, self._held = self._held[:count], self._held[count:]
        return [taken] if taken else []

    def _read(self) -> bool:
        piece = next(self._pieces, None)
        self._held += piece or ""
        return piece is not None
