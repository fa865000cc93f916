"""What one record of the language task says: a chat, a prompt with its completion, or a text."""

import ast
import datetime
import decimal
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# A table needs all the columns of one of these. The first of each is enough to ask a question.
LAYOUTS = (
    ("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"),
    ("text",),
)  # fmt: skip
FIELDS = (*(name for layout in LAYOUTS for name in layout), "input", "history", "system", "tools")
ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_NAMES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "function_call": "assistant", "function": "tool", "observation": "tool", "ipython": "tool",
}  # fmt: skip
REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    given: int = 0  # this many messages are the prompt, and are not trained on
    tools: list[Any] | None = None

    def answers(self) -> list[int]:
        """The indices of the assistant's turns that the model is trained on."""
        return [
            i
            for i, own in enumerate(self.messages[self.given :], self.given)
            if own["role"] == "assistant"
            and own.get("weight", 1)
            and (own["content"].strip() or "tool_calls" in own)
        ]

    def question(self) -> "Chat":
        """The chat without its last answer, if it has one."""
        answered = self.messages[-1]["role"] == "assistant"
        return self._replace(messages=self.messages[: self.given or (-1 if answered else None)])


Record = Chat | str


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def filled(value: Any) -> bool:
    if is_list(value):
        return len(value) > 0
    return value is not None and str(value == value) == "True" and value != ""  # not NaN or NA


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that has a value. Parquet and pandas give each record the fields of
    all the others too, empty."""
    return next((fields[name] for name in names if filled(fields.get(name))), None)


def _text(value: Any, name: str) -> str:
    if is_list(value) and all(isinstance(part, Mapping) for part in value):  # OpenAI's parts
        return "".join(_text(part.get("text"), name) for part in value)
    if not isinstance(value, str | int | float | decimal.Decimal | datetime.date):
        raise ValueError(f"its {name} is not text")
    return str(value).encode(errors="replace").decode()  # JSON can hold half a character


def _written(value: Any) -> Any:
    """Parses a list or a dict that was written as JSON or as a Python literal, as pandas does in a
    CSV file. None if that fails."""
    if not isinstance(value, str):
        return value
    for read in (json.loads, ast.literal_eval):
        try:
            return read(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _plain(value: Any) -> Any:
    """Converts arrays to lists, and drops the None fields that Parquet adds for other records'
    keys."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return [*map(_plain, value)] if is_list(value) else value


def objects(value: Any, complaint: str) -> list[Any]:
    value = _written(value)
    if not is_list(value) or not len(value) or not all(isinstance(m, Mapping) for m in value):
        raise ValueError(complaint)
    return _plain(value)


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a tool call to the form that chat templates take. OpenAI's files hold the arguments
    as JSON in a string."""
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("one of its tool calls has no name")
    arguments = function.get("arguments") or {}
    read = {"name": function["name"], "arguments": _written(arguments)}
    if not isinstance(read["arguments"], Mapping):
        read["arguments"] = arguments
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": read}


def _message(turn: Mapping[str, Any]) -> Message:
    speaker = str(_first(turn, "role", "from")).strip().lower()
    if (role := OTHER_NAMES.get(speaker, speaker)) not in ROLES:
        raise ValueError(f"the role {role!r:.30} is none of {', '.join(ROLES)}")
    content, calls = (
        turn.get("content", turn.get("value")),
        _first(turn, "tool_calls", "function_call"),
    )
    if speaker == "function_call":
        content, calls = None, content
    content = "" if calls and content is None else _text(content, "message's content")
    message: Message = {"role": role, "content": content}
    if calls:
        listed = [own] if isinstance(own := _written(calls), Mapping) else own
        message["tool_calls"] = [*map(_call, objects(listed, "its tool calls are not objects"))]
    if reasoning := _first(turn, *REASONING):
        message |= dict.fromkeys(REASONING, _text(reasoning, "reasoning"))
    if (weight := _first(turn, "weight")) not in (None, 0, 1):
        raise ValueError(f"a turn's weight is {weight!r:.30}, and can only be 0 or 1")
    if weight == 0:
        message["weight"] = 0
    return message | {name: turn[name] for name in ("name", "tool_call_id") if name in turn}


def _messages(value: Any) -> list[Message]:
    complaint = "its messages are not a list of objects with a role and a content"
    return [*map(_message, objects(value, complaint))]


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if not filled(value):
        return []
    return _messages(value) if is_list(value) else [{"role": role, "content": _text(value, name)}]


def _instructed(fields: Mapping[str, Any]) -> Chat:
    """Alpaca's layout, with the earlier pairs of turns that LLaMA-Factory adds to it."""
    history = _written(fields["history"]) if filled(fields.get("history")) else []
    if not is_list(history) or not all(is_list(pair) and len(pair) == 2 for pair in history):
        raise ValueError("its history is not a list of pairs of a question and an answer")
    parts = [_text(fields[k], k) for k in ("instruction", "input") if filled(fields.get(k))]
    messages = [
        {"role": role, "content": _text(content, "history")}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    messages.append({"role": "user", "content": "\n\n".join(parts)})
    return Chat(messages + _turns(fields.get("output"), "assistant", "output"))


def _chat(fields: Mapping[str, Any]) -> Chat | None:
    if (messages := _first(fields, "messages", "conversations")) is not None:
        return Chat(_messages(messages))
    if prompt := _turns(fields.get("prompt"), "user", "prompt"):
        answer = _turns(fields.get("completion"), "assistant", "completion")
        if answer or not filled(fields.get("instruction")):
            return Chat(prompt + answer, len(prompt))
    return _instructed(fields) if filled(fields.get("instruction")) else None


def parse(fields: Mapping[str, Any]) -> Record:
    """Parses one record from its own fields alone. Raises ValueError with the cause."""
    if (chat := _chat(fields)) is None:
        if filled(fields.get("text")):
            return _text(fields["text"], "text")
        raise ValueError("it has no messages, conversations, prompt, instruction or text")
    if filled(fields.get("system")):
        system = {"role": "system", "content": _text(fields["system"], "system")}
        if system != chat.messages[0]:
            chat = Chat([system, *chat.messages], chat.given and chat.given + 1)
    if filled(tools := fields.get("tools")) and str(tools).strip() != "[]":
        chat = chat._replace(tools=objects(tools, "its tools are not a list of objects"))
    return chat
