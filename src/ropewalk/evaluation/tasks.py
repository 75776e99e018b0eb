"""The tasks. Each makes items: tokens to plant in a text, and a question about them for its end."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

STRING_TOKENS = 16
CUE_TOKENS = 4
"""The start of a planted string tells the model which one is wanted, so it is not scored."""

WINNER_COUNTS, RIVAL_COUNT = (2, 2, 1, 1), 2
"""How often a label is followed by its most frequent word in each stretch of the document, and by the rival there."""

_VERBS = (
    "sold", "bought", "counted", "ordered", "lost", "found", "borrowed", "collected", "shipped", "stored", "earned",
    "spent", "won", "owed", "saved", "packed", "hid", "buried", "donated", "inherited", "weighed", "polished",
    "delivered", "received", "carried", "sorted", "stole", "dropped", "returned", "melted", "minted", "wanted",
)  # fmt: skip
_SUBJECTS = (
    "baker", "pilot", "gardener", "librarian", "plumber", "painter", "farmer", "teacher", "lawyer", "driver", "singer",
    "tailor", "chemist", "butcher", "actor", "banker", "miner", "judge", "poet", "barber", "waiter", "architect",
    "engineer", "soldier", "dancer", "shepherd", "mayor", "doctor", "hunter", "student", "merchant", "jeweller",
)  # fmt: skip


@dataclass(frozen=True)
class Item:
    """One question, and what answers it."""

    planted: list[list[int]]
    """Runs of tokens, in the order in which they are spread over the document."""
    question: list[int]
    """With its answer, as the document's end has it."""
    scored: range
    """The answer's place in `question`."""
    choices: tuple[int, ...] = ()
    """The tokens that the model chooses among. If there are none, it has the whole vocabulary."""

    @property
    def size(self) -> int:
        """The tokens that it takes from a document."""
        return sum(map(len, self.planted)) + len(self.question)


class Vocabulary:
    """A tokenizer, and the words that tasks can build with beside one text."""

    def __init__(self, tokenizer: Any, text: list[int]) -> None:
        self.tokenizer, self.seen = tokenizer, set(text)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` alone."""
        tokens: list[int] = self.tokenizer(text, add_special_tokens=False).input_ids
        return tokens

    @cached_property
    def used_words(self) -> list[int]:
        """The words of the text, or all of its tokens if those are few."""
        words = [token for token in sorted(self.seen) if self._word(token)]
        return words if len(words) >= 4 * STRING_TOKENS else sorted(self.seen)

    @cached_property
    def unused_words(self) -> list[int]:
        """Common words of one token that the text lacks, so that it does not add to their counts."""
        common = range(min(len(self.tokenizer), 16000))  # most tokenizers number their tokens by frequency
        words = ((token, self._word(token)) for token in common if token not in self.seen)
        return [t for t, word in words if word.islower() and self.encode(f"a {word}")[1:] == [t]]

    def _word(self, token: int) -> str:
        text: str = self.tokenizer.decode([token]).strip()
        return text if text.isalpha() and len(text) > 3 else ""


def strings(vocabulary: Vocabulary, draw: random.Random) -> Iterator[Item]:
    """Random words, to be continued from their start."""
    while True:
        string = draw.choices(vocabulary.used_words, k=STRING_TOKENS)
        yield Item([string], string, range(CUE_TOKENS, STRING_TOKENS))


def facts(vocabulary: Vocabulary, draw: random.Random) -> Iterator[Item]:
    """Sentences that give a five-digit number, to be completed. No two share their subject or their verb."""
    for subject, verb in zip(draw.sample(_SUBJECTS, len(_SUBJECTS)), draw.sample(_VERBS, len(_VERBS)), strict=True):
        cue, number = f"\nThe {subject} {verb}", str(draw.randrange(10**4, 10**5))
        sentence = vocabulary.encode(f"{cue} {number} coins.\n")
        start, stop = len(vocabulary.encode(cue)), len(vocabulary.encode(f"{cue} {number}"))
        # A tokenizer that cannot spell the number would leave nothing to look up.
        if vocabulary.tokenizer.decode(sentence[start:stop]).replace(" ", "") == number:
            yield Item([sentence], sentence, range(start, stop))


def frequent_words(vocabulary: Vocabulary, draw: random.Random) -> Iterator[Item]:
    """A label that is followed by several words, to be continued by the most frequent.

    Each stretch of the document has its own rival, so the winner leads in no single stretch, nor in the last half.
    """
    words = iter(draw.sample(vocabulary.unused_words, len(vocabulary.unused_words)))
    for label, winner, *rivals in zip(*[words] * (2 + len(WINNER_COUNTS)), strict=False):
        planted = []
        for rival, count in zip(rivals, WINNER_COUNTS, strict=True):
            local = [winner] * count + [rival] * RIVAL_COUNT
            planted += [[label, word] for word in draw.sample(local, len(local))]
        # The winner is last, so that a tie counts against the model.
        yield Item(planted, [label, winner], range(1, 2), (*rivals, winner))


class Task(NamedTuple):
    """A kind of question."""

    items: Callable[[Vocabulary, random.Random], Iterator[Item]]
    whole: bool
    """Whether an answer counts only if all its tokens are right. Otherwise each token counts."""
    share: float
    """The most of the shortest document that its items take."""
    local: bool = True
    """Whether an item is planted in one place, and so has a depth."""
    chance: float = 0.0
    """What guessing scores."""


TASKS = {
    "copy": Task(strings, whole=False, share=1 / 4),
    "facts": Task(facts, whole=True, share=1 / 4),
    "frequent": Task(frequent_words, whole=True, share=1 / 3, local=False, chance=1 / (1 + len(WINNER_COUNTS))),
}
