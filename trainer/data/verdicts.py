"""The names and values by which data says that an answer is good or bad."""

import re

MERITS = (
    *("label", "kto_tag", "thumbs", "thumb", "feedback", "rating", "vote", "verdict", "weight", "score", "reward"),
    *("thumbs_up", "good", "desirable", "correct", "liked", "accepted", "approved", "helpful", "passed"),
)
FAULTS = ("thumbs_down", "bad", "undesirable", "incorrect", "wrong", "disliked", "rejected", "unhelpful")
PREFIXES = ("", "is_", "was_", "user_", "human_")
INVERTED = frozenset(prefix + name for prefix in PREFIXES for name in FAULTS)  # Here true marks the bad answer.
VERDICT_COLUMNS = INVERTED | {prefix + name for prefix in PREFIXES for name in MERITS}
BAD_WORDS = (*FAULTS, "false", "down", "thumbsdown", "downvote", "dislike", "not_helpful", "👎")
# These are as often a class or a score, so they are verdicts only where the column holds nothing else.
BAD_MARKS = ("0", "0.0", "-1", "-1.0", "no", "negative", "fail", "failed")
GOOD_MARKS = ("1", "1.0", "+1", "yes", "true", "positive", "pass", "passed")
WORD_GAP = re.compile(r"[\s-]+")
SKIN_TONE = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")


def is_bad(key: str, value: str) -> bool:
    """`key` is a `column_key`, and `value` is in lower case."""
    if key in INVERTED:
        return value == "true"
    return key in VERDICT_COLUMNS and SKIN_TONE.sub("", WORD_GAP.sub("_", value)) in BAD_WORDS


def is_mark(key: str, value: str) -> bool:
    is_sentiment = key.endswith("label") and value in ("positive", "negative")
    return value in (*BAD_MARKS, *GOOD_MARKS) and not is_sentiment


def is_bad_mark(key: str, value: str) -> bool:
    return value in (GOOD_MARKS if key in INVERTED else BAD_MARKS)
