"""What one record of the language task says: a chat, a prompt with its completion, or a text."""

import ast
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

FIELDS = ("messages", "prompt", "completion", "text")
ROLES = ("system", "developer", "user", "assistant", "tool")
Message = dict[str, str]


class Chat(NamedTuple):
    messages: list[Message]
    given: int = 0  # so many are the prompt, whoever speaks in them

    def answers(self) -> list[int]:
        spoken = enumerate(self.messages[self.given :], self.given)
        return [i for i, m in spoken if m["role"] == "assistant" and m["content"].strip()]

    def question(self) -> list[Message]:
        """Without the last answer, if it has one."""
        if self.given:
            return self.messages[: self.given]
        return self.messages[: -1 if self.messages[-1]["role"] == "assistant" else None]


Record = Chat | str


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _filled(value: Any) -> bool:
    if _is_list(value):
        return len(value) > 0
    return value is not None and str(value == value) == "True" and value != ""  # not NaN or NA


def _text(value: Any, name: str) -> str:
    if _is_list(value) and all(isinstance(part, Mapping) for part in value):  # OpenAI's parts
        return "".join(_text(part.get("text"), name) for part in value)
    if not isinstance(value, str | int | float):
        raise ValueError(f"its {name} is no text")
    return str(value).encode(errors="replace").decode()  # JSON can hold half a character


def _written_list(cell: str) -> Any:
    """As JSON, or as pandas writes a list to a CSV file."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _messages(value: Any) -> list[Message]:
    value = _written_list(value) if isinstance(value, str) else value
    if not _is_list(value) or not len(value) or not all(isinstance(m, Mapping) for m in value):
        raise ValueError("its messages are no list of objects with a role and a content")
    roles = [str(message.get("role")).strip().lower() for message in value]
    if other := [role for role in roles if role not in ROLES]:
        raise ValueError(f"the role {other[0]!r:.30} is none of {', '.join(ROLES)}")
    contents = (_text(message.get("content"), "message's content") for message in value)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if not _filled(value):
        return []
    return _messages(value) if _is_list(value) else [{"role": role, "content": _text(value, name)}]


def parse(fields: Mapping[str, Any]) -> Record:
    """By its own fields alone. Raises ValueError with the cause."""
    if _filled(fields.get("messages")):
        return Chat(_messages(fields["messages"]))
    if prompt := _turns(fields.get("prompt"), "user", "prompt"):
        return Chat(
            prompt + _turns(fields.get("completion"), "assistant", "completion"), len(prompt)
        )
    if _filled(fields.get("text")):
        return _text(fields["text"], "text")
    raise ValueError("it has no messages, prompt or text")
