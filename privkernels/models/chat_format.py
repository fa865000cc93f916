"""Chats and texts as a language model's tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.chats import Chat, Message, Record
from ..ops.tokens import IGNORED

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
LONGEST_TOKEN = 64  # letters, on average. A record beyond that is not even tokenised.


def _shared(first: str, second: str) -> int:
    """The length of their common prefix."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass
class ChatFormat:
    """A record that it cannot take raises ValueError."""

    tokenizer: Any
    max_tokens: int
    vocabulary: int  # the model's, which may lack tokens that were added to the tokenizer

    def __post_init__(self) -> None:
        if not self.tokenizer.is_fast or self.tokenizer.eos_token is None:
            raise ValueError("the task language needs a fast tokenizer with an end-of-text token")
        self.tokenizer.chat_template = self.tokenizer.chat_template or PLAIN_TEMPLATE
        self._start = self.tokenizer.bos_token or self.tokenizer.eos_token

    def _rendered(self, messages: list[Message], *, asking: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asking
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses it: {error}") from error

    def _after(self, messages: list[Message], turn: int) -> str:
        """What the template writes after this turn's content, found by changing that content."""
        one, other = (
            self._rendered(
                [*messages[:turn], messages[turn] | {"content": c}, *messages[turn + 1 :]]
            )
            for c in "01"
        )
        return one[_shared(one, other) + 1 :]

    def _span(self, messages: list[Message], turn: int, whole: str) -> tuple[int, int]:
        """An answer's letters with the mark that ends it. Some templates write the last turn
        unlike the others, so the chat up to here need not be a prefix of the whole."""
        if not whole.endswith(after := self._after(messages, turn)):
            raise ValueError("the chat template hides where its answer ends")
        closing = after if turn + 1 == len(messages) else self._after(messages[: turn + 1], turn)
        end = len(whole) - len(after)
        if turn:
            start = _shared(self._rendered(messages[:turn], asking=True), whole)
        else:  # an empty chat cannot be rendered
            start = end - len(messages[0]["content"].strip())
        return start, end + _shared(closing.rstrip(), after)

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
        self._check_length(len(found["input_ids"]))
        if max(found["input_ids"], default=0) >= self.vocabulary:
            raise ValueError("it has a token that the model lacks")
        return found

    def example(self, record: Record) -> np.ndarray:
        """[2, tokens]: the ids, and as labels those of the answers, or of the whole of a text."""
        self._check_size(record)
        if isinstance(record, Chat):
            tokens = self._tokens(whole := self._rendered(record.messages))
            spans = [self._span(record.messages, turn, whole) for turn in record.answers()]
        else:
            tokens = self._tokens(whole := self._start + record + self.tokenizer.eos_token)
            spans = [(len(self._start), len(whole))] if record.strip() else []
        ids, learnt = np.array(tokens["input_ids"]), np.zeros(len(tokens["input_ids"]), bool)
        starts, ends = np.reshape(tokens["offset_mapping"], (-1, 2)).T
        for start, end in spans:
            learnt |= (ends > start) & (starts < end)
        if not learnt[1:].any():
            raise ValueError("it has no answer to learn")
        return np.stack([ids, np.where(learnt, ids, IGNORED)]).astype(np.int32)

    def prompt(self, record: Record) -> list[int]:
        """The ids after which the model answers a chat, or goes on with a text."""
        self._check_size(record)
        text = (
            self._rendered(record.question(), asking=True)
            if isinstance(record, Chat)
            else self._start + record
        )
        ids: list[int] = self._tokens(text)["input_ids"]
        self._check_length(len(ids) + 1)
        return ids
