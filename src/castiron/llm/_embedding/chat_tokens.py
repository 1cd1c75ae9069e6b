"""Makes the tokens of a model that reads its texts as messages, through a chat template."""

import itertools
from collections.abc import Sequence

from castiron.llm._chat import ChatTemplate
from castiron.llm._embedding.contents import EmbeddingContents
from castiron.llm._embedding.tokens import TextTokenizer, Tokens


class ChatTokenizer(TextTokenizer):
    def __init__(self, contents: EmbeddingContents) -> None:
        super().__init__(contents)
        assert contents.chat
        self._chat = contents.chat
        self._template = ChatTemplate(self._chat["template"], self._chat["special_tokens"])

    def texts(self, texts: Sequence[str], prompt: str) -> list[Tokens]:
        return self._conversations(("user",), [(text,) for text in texts], prompt)

    def pairs(self, pairs: Sequence[tuple[str, str]], prompt: str) -> list[Tokens]:
        return self._conversations(("query", "document"), pairs, prompt)

    def given(self, ids: list[int], prompt: str) -> Tokens:
        return Tokens(ids, [0] * len(ids))

    def _conversations(
        self, roles: Sequence[str], items: Sequence[Sequence[str]], prompt: str
    ) -> list[Tokens]:
        limit = self._contents.max_tokens
        rendered = [self._render(roles, texts, prompt) for texts in items]
        found = [self._cut(ids, limit) for ids in self._ids(rendered, [limit + 1] * len(items))]
        if self._chat["keeps_ending"] and any(len(ids) == limit for ids in found):
            ending = self._ending(roles, prompt)[-limit:]
            found = [x[: limit - len(ending)] + ending if len(x) == limit else x for x in found]
        return [self.given(ids, prompt) for ids in found]

    def _ending(self, roles: Sequence[str], prompt: str) -> list[int]:
        """What the template puts after any texts. The model's answer is read there."""
        rendered = [self._render(roles, [text] * len(roles), prompt) for text in ("a", "b c")]
        first, second = self._ids(rendered, list(map(len, rendered)))
        backwards = zip(reversed(first), reversed(second), strict=False)
        return [x for x, _ in itertools.takewhile(lambda both: both[0] == both[1], backwards)][::-1]

    def _render(self, roles: Sequence[str], texts: Sequence[str], prompt: str) -> str:
        turns = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
        is_flat = self._chat["is_flat"]
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        return self._template.render(messages, self._chat["variables"])
