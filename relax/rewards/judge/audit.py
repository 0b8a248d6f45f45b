"""Tries a judge on rows whose right verdict is known."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from relax.chat.reasoning import without_leading_reasoning
from relax.rewards.judge import templates
from relax.rewards.judge.judge import UNREADABLE, Judge
from relax.rewards.results import Fault

if TYPE_CHECKING:
    from relax.data.judged import Judged


async def verdicts_on(judge: Judge, cases: list[Judged], template: str) -> list[list[float | Fault]]:
    """For each case, the judge's score of each response. Under `pairwise`, each is scored in position A."""
    questions = []
    for case in cases:
        answers = [without_leading_reasoning(each).strip() for each in case.responses]
        criteria = judge.criteria(case.metadata)
        if template == "pairwise":
            orders = (answers, answers[::-1])
            questions += [templates.pairwise(case.prompt, criteria, a, b, judge.verdict_only) for a, b in orders]
        elif template == "rubric":
            questions += [templates.rubric(case.prompt, criteria, answer, judge.verdict_only) for answer in answers]
        else:
            questions += [
                templates.reference(case.prompt, case.reference, answer, judge.verdict_only) for answer in answers
            ]
    found = iter(await judge.decide(questions))
    return [[next(found) for _ in case.responses] for case in cases]


def _correlation(first: Any, second: Any) -> float | None:
    first, second = np.asarray(first, float), np.asarray(second, float)
    return float(np.corrcoef(first, second)[0, 1]) if len(first) > 2 and first.std() and second.std() else None


def _share_above(better: Any, worse: Any) -> float:
    """A tie counts as half."""
    return float(np.mean((np.sign(np.asarray(better) - np.asarray(worse)) + 1) / 2))


def report(cases: list[Judged], verdicts: list[list[float | Fault]], template: str) -> dict[str, Any]:
    calls = [value for each in verdicts for value in each]
    faults = [value for value in calls if isinstance(value, Fault)]
    unreadable = sum(fault.reason == UNREADABLE for fault in faults)
    result: dict[str, Any] = {"template": template, "rows": len(cases), "unreadable_share": unreadable / len(calls)}
    result["failed_share"] = (len(faults) - unreadable) / len(calls)
    read = [
        (case, each)
        for case, each in zip(cases, verdicts, strict=True)
        if not any(isinstance(value, Fault) for value in each) and (len(each) == 2 or case.truth is not None)
    ]
    result |= {"labelled_and_read": len(read), "agreement": None, "length_bias": None, "position_bias": None}
    if not read:
        return result
    values = np.array([each for _, each in read], float)
    lengths = np.array([list(map(len, case.responses)) for case, _ in read])
    if values.shape[1] == 2:
        result["agreement"] = _share_above(*values.T)
        result["length_bias"] = _correlation(lengths[:, 0] - lengths[:, 1], values[:, 0] - values[:, 1])
        if template == "pairwise":
            result["position_bias"] = _share_above(values, 0.5) - 0.5
        return result
    value, truth = values[:, 0], np.array([case.truth for case, _ in read], float)
    result["agreement"] = float(np.mean(np.abs(value - truth) < (0.3 if template == "rubric" else 0.5)))
    higher, lower = np.nonzero(truth[:4096, None] > truth[:4096])
    result["ranking_agreement"] = _share_above(value[higher], value[lower]) if len(higher) else None
    # Good responses may really be longer. Only the effect of length at an equal true score counts as a bias.
    levels = np.unique(truth, return_inverse=True)[1]
    beyond = [x - (np.bincount(levels, x) / np.bincount(levels))[levels] for x in (lengths[:, 0], value)]
    return result | {"length_bias": _correlation(*beyond)}
