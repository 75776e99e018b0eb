"""The documents, the scores on them, and the length that a method keeps."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from evaluation import words
from hf.common import close, differs, logits
from hf.tiny import build, tokens

import ropewalk as rw
from ropewalk.evaluation import Trial, answers, compare, extended_copy, losses, scoring

TOKENIZER = words.tokenizer()
LABELS = set(TOKENIZER.convert_tokens_to_ids(words.UNUSED))


def trial(length, trained, documents=1, tokenizer=TOKENIZER):
    return Trial.of(tokenizer, words.text(length * documents), length, trained, documents)


class Reader(torch.nn.Module):
    """A perfect reader of the last `window` tokens. It continues the longest match, and after a label it counts."""

    device = torch.device("cpu")

    def __init__(self, window, counts=True):
        super().__init__()
        self.window, self.counts, self.head = window, counts, torch.nn.Identity()

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, **options):
        ids, earlier, votes = input_ids[0].tolist(), {}, []
        for i, token in enumerate(ids):
            for n in [1] * self.counts if token in LABELS else range(2, min(i, 8) + 1):
                places = earlier.setdefault(tuple(ids[i + 1 - n : i + 1]), [])
                votes += [(i, ids[j + 1], 4.0**n) for j in places if i - j < self.window]
                places.append(i)
        hidden = torch.zeros(len(ids), len(words.WORDS))
        if votes:
            rows, columns, weights = map(torch.tensor, zip(*votes, strict=True))
            hidden.index_put_((rows, columns), weights, accumulate=True)
        return SimpleNamespace(logits=self.head(hidden[None]))


@pytest.mark.parametrize("family", ["gemma2", "cohere", "minicpm3", "qwen3_vl", "llama4_text"])
def test_the_chunked_head_gives_the_models_own_losses(family, monkeypatch):
    monkeypatch.setattr(scoring, "HEAD_CHUNK", 7)
    model, ids, rows = rw.extend(build(family), 64, "stepwise"), tokens(40)[0], []
    expected = logits(model, ids[None])[0, :-1]
    with model.get_output_embeddings().register_forward_hook(lambda _, inputs, out: rows.append(out.shape[1])):
        close(losses(model, ids), torch.nn.functional.cross_entropy(expected, ids[1:], reduction="none"))
    assert max(rows) == 7
    close(logits(model, ids[None])[0, :-1], expected)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(rw.RopeError, match="LlamaModel cannot be scored"):
        losses(build().model, tokens(8)[0])


def test_extended_copies_share_weights_and_leave_each_other_alone():
    model, ids = rw.extend(build(), 128, "linear"), tokens(60)
    before = logits(model, ids)
    copies = {method: extended_copy(model, 64, method) for method in ("yarn", "stepwise")}
    for method, copy in copies.items():
        assert all(ours is theirs for ours, theirs in zip(copy.parameters(), model.parameters(), strict=True))
        close(logits(copy, ids), logits(rw.extend(build(), 64, method), ids))
        differs(logits(copy, ids), before)
    assert torch.equal(logits(model, ids), before)


@pytest.mark.parametrize(
    ("length", "trained", "lengths"),
    [
        (2048, 512, [512, 1024, 2048]),
        (1100, 512, [512, 1100]),
        (513, 512, [512, 513]),
        (300, 512, [300]),
        (256, 32, [128, 256]),
    ],
)
def test_every_length_asks_the_same_questions(length, trained, lengths):
    made = trial(length, trained).documents
    assert [len(document.tokens) for (document,) in made.values()] == list(made) == lengths
    asked = [
        {task: [one.tokens[q.places].tolist() for q in group] for task, group in one.questions.items()}
        for (one,) in made.values()
    ]
    assert all(one == asked[0] for one in asked)


@pytest.mark.parametrize("task", ["copy", "facts"])
def test_each_answer_was_planted_once_and_in_order_of_depth(task):
    for document in trial(4096, 1024, documents=3).documents[4096]:
        places = [question.places for question in document.questions[task]]
        windows = document.tokens.unfold(0, len(places[0]), 1)
        found = [(windows == document.tokens[asked]).all(1).nonzero()[:, 0].tolist() for asked in places]
        assert [repeat for _, repeat in found] == [asked[0] for asked in places] != sorted(a[0] for a in places)
        assert found == sorted(found) and found[0][0] < 4096 / 4 < 4096 / 2 < found[-1][0]


def test_the_most_frequent_word_leads_overall_but_not_in_the_first_quarter_or_the_last_half():
    for document in trial(2048, 1024, documents=3).documents[2048]:
        ids = document.tokens.tolist()
        for question in document.questions["frequent"]:
            at = int(question.places)
            followers = [ids[i + 1] for i in range(at - 1) if ids[i] == ids[at - 1]]
            (first, most), (_, second) = Counter(followers).most_common(2)
            assert first == ids[at] and most > 2 * second and set(followers) == set(question.choices)
            for part in (Counter(followers[:4]), Counter(followers[-6:])):
                assert part.pop(first) <= max(part.values())


def test_a_fact_counts_only_when_whole():
    (document,) = trial(1024, 1024).documents[1024]
    assert all(scores.tolist() == [1] * len(scores) for scores in answers(Reader(1024), document).values())
    for task in ("copy", "facts"):
        document.tokens[document.questions[task][0].places[-1]] = 0
    scores = answers(Reader(1024), document)
    assert (scores["copy"][0], scores["facts"][0]) == (11 / 12, 0)


def test_tasks_that_a_tokenizer_cannot_write_are_left_out():
    (document,) = trial(1024, 1024, tokenizer=words.tokenizer(["?", *words.USED[:80]])).documents[1024]
    assert list(document.questions) == ["copy"]


def test_a_method_keeps_the_length_that_it_can_see():
    model, steps = Reader(1024), []
    variants = {"none": model, "double": Reader(2048), "all": Reader(4096), "blind": Reader(0)}
    result = compare(model, trial(4096, 1024), variants, lambda *step: steps.append(step))
    assert result.doable == ["copy", "facts", "frequent"]
    for score, length in zip(result.scores, [1024, 2048, 4096, 0], strict=True):
        assert score.effective_length == dict.fromkeys([*result.doable, "all"], length)
    depths = result.scores[1].tasks["copy"][4096].by_depth
    assert (depths[0], depths[-1]) == (0, 1)
    assert steps[0][1] == 0 and steps[-1][1] + 4096 == steps[-1][2]


def test_no_length_is_given_for_a_task_that_the_model_cannot_do():
    result = compare(Reader(1024, counts=False), trial(2048, 1024), {"better": Reader(2048)})
    assert result.scores[0].tasks["frequent"][2048].score == 1
    assert result.scores[0].effective_length == {"copy": 2048, "facts": 2048, "frequent": None, "all": 2048}


def test_a_trained_length_too_short_for_the_tasks_gives_no_own_score():
    result = compare(Reader(256), trial(256, 64), {"same": Reader(256)})
    assert not result.own and set(result.scores[0].effective_length.values()) == {None}
