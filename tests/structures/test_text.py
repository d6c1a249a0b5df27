"""Phrase parsing, tokenization and horizontal flipping of texts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grounding_zoo import ZooError
from grounding_zoo.data.text_flip import flip_text
from grounding_zoo.models.prompts import HFTextEncoder, WordEncoder
from grounding_zoo.structures.text import Text


def test_brackets_mark_phrases():
    assert Text.parse("[a man] rides [a horse].") == Text("a man rides a horse.", ((0, 5), (12, 19)))
    assert Text.parse(" a man ").phrases == ["a man"]


@pytest.mark.parametrize("marked", ["", " \n", "[a man", "a man]", "[a [man]]", "]a[", "a [] b", "[ ]"])
def test_parse_rejects_malformed_text(marked):
    with pytest.raises(ZooError, match=r"empty|brackets"):
        Text.parse(marked)


def test_phrase_spans_map_to_subword_tokens(small_bert):
    prompt = HFTextEncoder(32, str(small_bert))([[Text.parse("[Two CIRCLES] of [a man]")], [Text.parse("red")]])
    # [CLS] two circle ##s of a man [SEP]
    assert [row.nonzero().flatten().tolist() for row in prompt.phrase_tokens] == [[1, 2, 3], [5, 6], [1]]
    assert prompt.phrase_prompt.tolist() == [0, 0, 1]
    assert prompt.by_phrase().image.tolist() == [0, 0, 1]
    assert prompt.by_phrase().mask.sum(1).tolist() == [5, 4, 3]


def test_local_text_encoder_matches_transformers(small_bert):
    from transformers import AutoModel, AutoTokenizer

    encoder = HFTextEncoder(32, str(small_bert)).eval()
    assert encoder.load_pretrained()
    tokens = AutoTokenizer.from_pretrained(small_bert)("The two red circles", return_tensors="pt")
    expected = AutoModel.from_pretrained(small_bert)(**tokens).last_hidden_state
    torch.testing.assert_close(encoder([[Text.whole("The two red circles")]]).tokens, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_hub_text_encoder_matches_transformers(name):
    from transformers import AutoModel, AutoTokenizer

    encoder = HFTextEncoder(32, name).eval()
    encoder.load_pretrained()
    assert encoder.max_tokens == 512
    expected = AutoModel.from_pretrained(name)(**AutoTokenizer.from_pretrained(name)("A café", return_tensors="pt"))
    tokens = encoder([[Text.whole("A\xa0café"), Text.whole("a much longer text than that one")]]).tokens
    torch.testing.assert_close(tokens[:1, : expected[0].shape[1]], expected[0], atol=1e-4, rtol=0)


def test_text_encoder_reports_truncation(small_bert):
    encoder = HFTextEncoder(32, str(small_bert), max_tokens=5)
    short_text, long_text = Text.whole("the red circle"), Text.whole("the two red circle")
    encoder.check([short_text])
    assert encoder.too_long([short_text, long_text]) == [long_text]
    assert encoder([[long_text]]).tokens.shape[1] == 5
    with pytest.raises(ZooError, match="longer than the 5 tokens"):
        encoder.check([long_text])
    with pytest.raises(ZooError, match="is empty"):
        encoder.check([Text.whole("\u200b")])
    with pytest.raises(ZooError, match="at most 64"):
        HFTextEncoder(32, str(small_bert), max_tokens=65)


def test_vocabulary_keeps_most_frequent_words_and_never_evicts(capsys):
    encoder = WordEncoder(8, capacity=6)
    encoder.fit([Text.whole("Red red, CIRCLE circle circle")])
    encoder.fit([Text.whole("mug")])
    assert encoder.vocabulary[3:] == ["circle", "red", ","]
    encoder.check([Text.whole("red mug")])
    assert "mug" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("left of the right one", "right of the left one"),
        ("bright upright copyright cleft", "bright upright copyright cleft"),
        ("Leftmost, RIGHT-hand, topleft", "Rightmost, LEFT-hand, topright"),
        ("man on the right behind a car", "man on the left behind a car"),
        ("donut at 3 o'clock", None),
        ("donut at 9", None),
        ("guy on rt", None),
        ("centerleft, leftish", "centerright, rightish"),
        ("guy ontheleft", None),
        ("dog right next to the man", None),
        ("the left over pizza", None),
    ],
)
def test_flip_text_swaps_direction_words(before, after):
    assert flip_text(Text.whole(before)) == (after and Text.whole(after))


@given(st.lists(st.lists(st.sampled_from(["left", "Right", "bright", "leftmost", "é"]), min_size=1), min_size=1))
def test_flip_text_updates_spans(phrases):
    flipped_words = {"left": "right", "Right": "Left", "leftmost": "rightmost"}
    text = Text.parse(" and left ".join(f"[{' '.join(words)}]" for words in phrases))
    assert flip_text(text).phrases == [" ".join(flipped_words.get(word, word) for word in words) for words in phrases]
    assert flip_text(flip_text(text)) == text
