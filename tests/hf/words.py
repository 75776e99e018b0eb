"""A tokenizer for the tiny models, in which token n is the word "wn"."""

from hf.tiny import VOCAB
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def word_tokenizer(**options):
    inner = Tokenizer(models.WordLevel({"<end>": 0} | {f"w{index}": index for index in range(1, VOCAB)}, "<end>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(["<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<end>", eos_token="<end>", **options)


def text(ids):
    return " ".join(f"w{index}" for index in ids.flatten().tolist())
