"""Running generators that yield questions and are sent the answers."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")
Relayed = TypeVar("Relayed")
T = TypeVar("T")


def drive(asker: Generator[Question, Answer, T], answer: Callable[[Question], Answer]) -> T:
    """Answer every question, and return the generator's result."""
    try:
        question = next(asker)
        while True:
            question = asker.send(answer(question))
    except StopIteration as finished:
        return finished.value


def relay(
    asker: Generator[Question, Answer, T], reword: Callable[[Question], Relayed]
) -> Generator[Relayed, Answer, T]:
    """Pass every question on in another form, and return the generator's result."""
    try:
        question = next(asker)
        while True:
            question = asker.send((yield reword(question)))
    except StopIteration as finished:
        return finished.value
