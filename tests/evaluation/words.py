"""A tokenizer of whole words and digits, and a text for it."""

import random
from itertools import product
from string import ascii_lowercase, digits

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ropewalk.evaluation import tasks

_MADE_UP = ["word" + "".join(letters) for letters in product(ascii_lowercase, repeat=2)]
USED, UNUSED = _MADE_UP[:300], _MADE_UP[300:]
# Capitals keep the facts' words out of the other tasks.
WORDS = ["?", "The", "Coins", ".", *digits, *USED, *UNUSED, *map(str.title, (*tasks._SUBJECTS, *tasks._VERBS))]


def tokenizer(words=WORDS):
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    replaced = (*tasks._SUBJECTS, *tasks._VERBS, "coins")
    inner.normalizer = normalizers.Sequence([normalizers.Replace(f" {word}", f" {word.title()}") for word in replaced])
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits(True)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="?")


def text(length):
    return " ".join(random.Random(0).choices(USED, k=length))
