import json
import re
from pathlib import Path

import pytest

from relax.errors import UsageError
from relax.rewards import maths, score, text

HERE = Path(__file__).parent


@pytest.mark.parametrize("line", (HERE / "answers.jsonl").read_text().splitlines())
def test_model_labelled_answers(line):
    case = json.loads(line)
    assert score(case["rm_type"], case["response"], case["label"]) == case["expected"]


@pytest.mark.parametrize("line", (HERE / "more_answers.txt").read_text().splitlines()[1:])
def test_model_labelled_mathematics(line):
    response, _, label = line[2:].rpartition(" ~ ")
    assert score("math", re.sub(r"\[\[(.*?)\]\](?!\])", r"\\boxed{\1}", response), label) == int(line[0])


def test_score_gives_a_float_for_every_rule_and_names_them():
    assert score("math", r"\boxed{e-5}", 0.00001) == score("format", "<think>Hm.", None) == 0
    assert score("exact", "0.00001", [0.00001]) == score("format", "[THINK]Hm.[/THINK]So.", None) == 1
    assert type(score("dapo", "Answer: 4", 4.0)) is float
    with pytest.raises(UsageError, match="Did you mean math"):
        score("maths", "4", "4")


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("Saturday", "Saturday", 1),
        (" saturday.\n", "Saturday", 1),
        ('**"New  York"**', "new york", 1),
        ("<think>Friday?</think>\nSaturday", "Saturday", 1),
        ("NYC", ["New York", "NYC"], 1),
        ("cafe\u0301", "café", 1),
        ("It is Saturday", "Saturday", 0),
        ("", "Saturday", 0),
        ("", "*", 0),
        ("7", "007", 0),
        ("5", "-5", 0),
        ("5", ".5", 0),
        ("314", "3.14", 0),
        ("C", "C++", 0),
    ],
)
def test_exact(response, label, expected):
    assert text.exact(response, label) == expected


@pytest.mark.parametrize(
    ("response", "label", "precision", "recall"),
    [
        ("It ships on Saturday.", "Saturday", 1 / 4, 1),
        ("red red red", "red fox", 1 / 3, 1 / 2),
        ("A", "a", 1, 1),
        ("+", "+", 1, 1),
        ("about -3.5, say", "-3.5", 1 / 3, 1),
        ("well-known", "known well", 1, 1),
        ("在北京", "北京", 2 / 3, 1),
        ("नई दिल्ली", "दिल्ली", 1 / 2, 1),
        ("big apple", ["New York", "the big apple"], 1, 2 / 3),
    ],
)
def test_f1(response, label, precision, recall):
    assert text.f1(response, label) == pytest.approx(2 * precision * recall / (precision + recall))


def test_f1_without_shared_words():
    assert text.f1("", "a") == text.f1("5", "-5") == text.f1("3", "3.14") == text.f1("!", "?") == 0


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (r"So \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{(x+1)^2}", "$x^2+2x+1$", 1),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"\boxed{1,000}", "1000", 1),
        (r"\boxed{25}", "025", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{3}, no: \boxed{4}", "4", 1),
        (r"\boxed{4}, no: \boxed{3}", "4", 0),
        (r"\boxed{4} and \boxed{3", "4", 1),
        (r"\boxed{72}", "48 + 24 = 72 clips\n#### 72", 1),
        (r"\boxed{5}", r"Adding gives $\boxed{5}$.", 1),
        (r"\boxed{5}", ["4", "5"], 1),
        ("3 + 4 = 7\n#### 7", "7", 1),
        ("#### 1. Add\nShe sold 72 clips.", "72", 1),
        ("The answer is 72 clips.", "72", 1),
        ("The answer is $18.", "18", 1),
        ("The answer is $\\pi/2$.", r"\frac{\pi}{2}", 1),
        ("The answer is:\n\\[\n\\frac{3}{4}\n\\]", "0.75", 1),
        ("She has 12 apples. The answer is correct.", "12", 1),
        ("42", "42", 1),
        ("x+1", "1+x", 1),
        ("x+1", "1", 0),
        ("-42", "42", 0),
        (r"\boxed{1, 2, 3}", "2", 0),
        (r"\boxed{}", "0", 0),
        (r"\boxed{listen}", "silent", 0),
        ("The answer is Paris.", r"\text{paris}", 1),
        ("No idea.", "4", 0),
        ("", "4", 0),
    ],
)
def test_math(response, label, expected):
    assert maths.math(response, label) == expected


def test_dapo():
    assert maths.dapo("2 + 2\nAnswer: 4", "4") == {"score": 1, "acc": 1}
    assert maths.dapo("**Answer:** $\\boxed{4}$", "4")["score"] == 1
    assert maths.dapo("Answer: 4\nAnswer: 5", "4") == maths.dapo("It is 4", "4") == {"score": -1, "acc": 0}


def test_deepscaler_needs_a_box_after_the_thinking():
    responses = [r"hm</think>\boxed{4}", r"###Response \boxed{4}", r"\boxed{4}", r"\boxed{4}</think>4"]
    assert [maths.deepscaler(response, "4") for response in responses] == [1, 1, 0, 0]


@pytest.mark.parametrize("separator", [". ", "\n"])
@pytest.mark.parametrize(
    ("reward", "layout"),
    [
        (maths.math, "\\boxed{%s}"),
        (maths.math, "The answer is %s"),
        (maths.dapo, "Answer: %s"),
        (maths.deepscaler, "</think>\\boxed{%s}"),
    ],
)
def test_trailing_prose_does_not_change_the_score(reward, layout, separator):
    prose = separator + "I checked it 3 times, as in section 17, and the answer is consistent. " * 200
    right, wrong = reward(layout % 42, "42"), reward(layout % 17, "42")
    assert right != wrong
    assert (reward(layout % 42 + prose, "42"), reward(layout % 17 + prose, "42")) == (right, wrong)


@pytest.mark.parametrize("reward", [text.exact, text.f1, maths.math])
def test_a_missing_label_is_a_fault_and_not_a_zero(reward):
    with pytest.raises(ValueError, match="needs a label"):
        reward("None", None)
