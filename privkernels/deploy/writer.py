"""A trained language model with its tokenizer and its chat template."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data import corpus
from ..data.corpus import Corpus
from ..data.source import Options
from ..data.statistics import EXACT
from ..models import writing
from ..training.finished import LanguageRun
from ..training.trainer import seeded
from ..training.written import make_task
from . import notices

MAX_NEW_TOKENS = 128


class Writer:
    """What `load` returns for the task language. `module` and `tokenizer` are transformers' own.

    At `temperature` 0 it writes the likeliest token each time. Otherwise it samples, by `seed` if
    one is given and by torch's generator if not.
    """

    task = "language"

    def __init__(self, run: LanguageRun) -> None:
        self._run, self._format = run, run.format
        self.module: Any = run.load()
        run.attach_ledger(self.module)
        self.tokenizer: Any = self._format.tokenizer

    def _read(self, data: Any, dialect: Mapping[str, Any], *, answered: bool) -> Corpus:
        """Reads the data, or its test part if it has one. The texts may be in the run's text column
        or in `text`."""
        manifest = self._run.dialect(data, **dialect)
        options = Options(labelled=answered, text_column=self._run.settings.text_column)
        whole, part = corpus.frame(data, "data", manifest, options)
        framed = part or whole
        if only := options.text_column:
            framed.rename(only, "text")
        encode = self._format.example if answered else self._format.prompt
        return Corpus.of(framed, manifest, dataclasses.replace(options, text_column=None), encode)

    def _write(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int = MAX_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> list[str]:
        if max_new_tokens < 1 or not 0 <= temperature < math.inf or not 0 <= (seed or 0) < 2**63:
            raise ValueError("max_new_tokens must be positive, and temperature and seed at least 0")
        with contextlib.nullcontext() if seed is None else seeded(seed):
            texts = writing.write(self.module, self.tokenizer, prompts, max_new_tokens, temperature)
        return [text.strip() for text in texts]

    def predict(
        self,
        data: Any,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> list[str]:
        """The answer to each chat or prompt, and what follows each text. `data` is a path, a
        DataFrame, or a list of records, of lists of messages, or of strings, which are prompts."""
        if isinstance(data, list):
            keys: dict[type, str] = {str: "prompt", list: "messages"}
            data = [{keys[type(own)]: own} if type(own) in keys else own for own in data]
        source = self._read(data, {}, answered=False)
        if problems := source.left_out():  # the answers would not line up with the records
            raise ValueError(str(problems[0]))
        return self._write([*source.encoded], max_new_tokens, temperature, seed)

    __call__ = predict

    def sample(
        self,
        count: int,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> list[str]:
        """Synthetic texts, from a model that learnt plain texts. They cost no further privacy."""
        return self._write([self._format.prompt("")] * count, max_new_tokens, temperature, seed)

    def _rows(self, data: str | Path, dialect: Mapping[str, Any], **how: Any) -> list[list[Any]]:
        """The rows of predictions.csv. A record that cannot be read keeps its row, with no
        answer."""
        source = self._read(data, dialect, answered=False)
        problems = source.left_out()
        notices.unanswered(problems)
        usable = [i for i in range(len(source)) if i not in source.causes]
        texts = self._write([*source.encoded[usable]], **how)
        rows = [[source.places[i][1], text] for i, text in zip(usable, texts, strict=True)]
        return sorted(rows + [[problem.row, ""] for problem in problems])

    def _evaluate(self, data: str | Path | None, dialect: Mapping[str, Any]) -> dict[str, Any]:
        run = self._run
        if data:
            examples = self._read(data, dialect, answered=True).examples(run.manifest)
            notices.unscored(examples.problems)
        else:
            examples = run.splits(checked=False)["test"]
        task = make_task(self.module, self._format, examples, run.recipe_for(self.module))
        scores = task.scores(task.outputs(), EXACT)
        return {**task.named("test", scores.figures), "test_examples": len(examples)}
