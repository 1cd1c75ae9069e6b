"""A record that travels in a file as a JSON attachment."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import ClassVar, Self

from castiron._support.errors import LoadError


@dataclass(frozen=True)
class Attached:
    NAME: ClassVar[str]

    def attachments(self) -> dict[str, bytes]:
        return {self.NAME: json.dumps(asdict(self)).encode()}

    @classmethod
    def read(cls, attachments: Mapping[str, bytes]) -> Self | None:
        """A field that a later castiron adds could change the answers, so it is refused."""
        if cls.NAME not in attachments:
            return None
        try:
            found = json.loads(attachments[cls.NAME]).items()
            return cls(**{name: tuple(x) if isinstance(x, list) else x for name, x in found})
        except (AttributeError, TypeError, ValueError) as error:
            raise LoadError(f"cannot read {cls.NAME} ({error}); upgrade castiron") from None
