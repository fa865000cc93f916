"""Tells the user about records that `eval` and `predict` could not use."""

import sys
from collections.abc import Sequence

from ..data.examples import Problem


def unscored(problems: Sequence[Problem]) -> None:
    if problems:
        print(f"Left out {len(problems)} records, such as {problems[0]}.", file=sys.stderr)


def unanswered(problems: Sequence[Problem]) -> None:
    if problems:
        print(f"{len(problems)} records have no answer, such as {problems[0]}.", file=sys.stderr)
