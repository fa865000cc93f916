"""Chats and texts as a language model's tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.chats import REASONING, Chat, Message, Record
from ..ops.tokens import IGNORED

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content | trim }}"
    "{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
LONGEST_TOKEN = 64  # characters per token; a text too long even at this rate is not tokenised


def _shared(first: str, second: str) -> int:
    """The length of their common prefix."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _up_to(chat: Chat, turns: int) -> Chat:
    return chat._replace(messages=chat.messages[:turns])


def _without(message: Message, names: tuple[str, ...]) -> Message:
    return {name: value for name, value in message.items() if name not in names}


@dataclass
class ChatFormat:
    """Tokenises records for training and for prompting. A record that it cannot take raises
    ValueError."""

    tokenizer: Any
    max_tokens: int
    vocabulary: int  # the model's, which may lack tokens that were added to the tokenizer
    cuts_texts: bool = True  # if False, a long text is left out, as in version 0.3.0

    def __post_init__(self) -> None:
        if not self.tokenizer.is_fast or self.tokenizer.eos_token is None:
            raise ValueError("the task language needs a fast tokenizer with an end-of-text token")
        self.tokenizer.chat_template = self.tokenizer.chat_template or PLAIN_TEMPLATE
        self._start = self.tokenizer.bos_token or self.tokenizer.eos_token

    def _rendered(self, chat: Chat, *, asking: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, tokenize=False, add_generation_prompt=asking
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses it: {error}") from error

    def _after(self, chat: Chat, turn: int) -> str:
        """What the template writes after this turn's content, found by changing that content."""
        before, (own, *later) = chat.messages[:turn], chat.messages[turn:]
        plain = _without(own, ("tool_calls",))
        one, other = (
            self._rendered(chat._replace(messages=[*before, plain | {"content": c}, *later]))
            for c in "01"
        )
        return one[_shared(one, other) + 1 :]

    def _answer_start(self, chat: Chat, turn: int, whole: str) -> int:
        asked = self._rendered(_up_to(chat, turn), asking=True)
        start = _shared(asked, whole)
        # Some templates drop the reasoning of earlier turns once the user has spoken again.
        if start < len(asked) and any(REASONING[0] in own for own in chat.messages[:turn]):
            return max(start, len(whole) - len(self._after(chat, turn - 1)))
        return start

    def _answer_end(self, chat: Chat, turn: int, whole: str) -> int:
        """The offset in `whole` just after this answer's end-of-turn mark. Some templates write the
        last turn unlike the others, so the chat up to here need not be a prefix of the whole."""
        so_far = _up_to(chat, turn + 1)
        calls = "tool_calls" in chat.messages[turn]  # which may end with a mark of their own
        if calls and whole.startswith(written := self._rendered(so_far).rstrip()):
            return len(written)
        if not whole.endswith(after := self._after(chat, turn)):
            raise ValueError("the chat template hides where its answer ends")
        closing = after if turn + 1 == len(chat.messages) else self._after(so_far, turn)
        return len(whole) - len(after) + _shared(closing.rstrip(), after)

    def _span(self, chat: Chat, turn: int, whole: str) -> tuple[int, int]:
        """The start and the end of this answer in the rendered chat `whole`."""
        if turn:
            start = self._answer_start(chat, turn, whole)
        else:  # an empty chat cannot be rendered
            start = (
                len(whole) - len(self._after(chat, 0)) - len(chat.messages[0]["content"].strip())
            )
        return start, self._answer_end(chat, turn, whole)

    def _check_written(self, chat: Chat, whole: str) -> None:
        """Refuses a chat whose tools, tool calls or last reasoning the template would silently
        drop. It may drop earlier turns' reasoning."""
        *earlier, last = chat.messages
        calls = (call for own in chat.messages for call in own.get("tool_calls", ()))
        lost = {
            "tool calls": any(call["function"]["name"] not in whole for call in calls),
            "tools": chat.tools and self._rendered(chat._replace(tools=None)) == whole,
            "reasoning": REASONING[0] in last
            and self._rendered(chat._replace(messages=[*earlier, _without(last, REASONING)]))
            == whole,
        }
        if name := next(filter(lost.get, lost), None):
            raise ValueError(
                f"the model's chat template does not write its {name}: take that out of the "
                "records, or use a model whose template does"
            )

    def _check_length(self, tokens: float) -> None:
        if tokens > self.max_tokens:
            raise ValueError(f"it is longer than --max-tokens {self.max_tokens}")

    def _check_size(self, record: Record) -> None:
        texts = [m["content"] for m in record.messages] if isinstance(record, Chat) else [record]
        self._check_length(max(len(texts), sum(map(len, texts)) / LONGEST_TOKEN))

    def _tokens(self, text: str) -> Any:
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if max(found["input_ids"], default=0) >= self.vocabulary:
            raise ValueError("it has a token that the model lacks")
        return found

    def example(self, record: Record) -> np.ndarray:
        """[2, tokens]: the ids, and as labels those of the answers, or of the whole of a text. A
        long text is several such examples end to end, which `pieces` takes apart."""
        if not (cuts := self.cuts_texts and isinstance(record, str) and self.max_tokens > 1):
            self._check_size(record)
        if isinstance(record, Chat):
            self._check_written(record, whole := self._rendered(record))
        else:
            whole = self._start + record + self.tokenizer.eos_token
        tokens = self._tokens(whole)
        if not cuts:
            self._check_length(len(tokens["input_ids"]))
        if isinstance(record, Chat):
            spans = [self._span(record, turn, whole) for turn in record.answers()]
        else:
            spans = [(len(self._start), len(whole))] if record.strip() else []
        ids, learnt = np.array(tokens["input_ids"]), np.zeros(len(tokens["input_ids"]), bool)
        starts, ends = np.reshape(tokens["offset_mapping"], (-1, 2)).T
        for start, end in spans:
            learnt |= (ends > start) & (starts < end)
        if not learnt[1:].any():
            raise ValueError("it has no answer to learn")
        example = np.stack([ids, np.where(learnt, ids, IGNORED)]).astype(np.int32)
        if len(ids) <= self.max_tokens:
            return example
        # Of even lengths, since each will count as much as the others, and each with the start.
        parts = np.array_split(example[:, 1:], -(-(len(ids) - 1) // (self.max_tokens - 1)), 1)
        return np.hstack([own for part in parts for own in (example[:, :1], part)])

    def pieces(self, example: np.ndarray) -> list[np.ndarray]:
        """Splits a long text's example into those that the model takes one at a time."""
        return np.array_split(example, -(-example.shape[1] // self.max_tokens), 1)

    def prompt(self, record: Record) -> list[int]:
        """The ids after which the model answers a chat, or goes on with a text."""
        self._check_size(record)
        if isinstance(record, Chat):
            asked = record.question()
            self._check_written(asked, self._rendered(asked))
            text = self._rendered(asked, asking=True)
        else:
            text = self._start + record
        ids: list[int] = self._tokens(text)["input_ids"]
        self._check_length(len(ids) + 1)
        return ids
