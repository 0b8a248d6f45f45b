"""Experiments on the weights that the engine held."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from relax.explain.gap.case import Case, Cause
from relax.explain.gap.effects import Replacement, first_order_effects
from relax.explain.gap.reference import Reference
from relax.explain.gap.rounding import Gap, engine_minus
from relax.explain.gap.versions import Version
from relax.sample import Floats

TRIALS, ROUNDS = 8, 4
LONGEST_FOR_GRADIENTS = 4096
SYNC_ADVICE = (
    "Try another transport, such as --weight-sync disk, keep --sglang-verify-weights on, and check that nothing else "
    "loads weights into the engine."
)


def named(tensors: Sequence[str]) -> str:
    return ", ".join(tensors[:3]) + f" and {len(tensors) - 3} more" * (len(tensors) > 3)


def stale(version: int, step: int, tensors: Sequence[str] = ()) -> Cause:
    """Without `tensors`, all of them are."""
    what = f"The engine held {named(tensors)} at" if tensors else "The engine sampled with all the weights of"
    summary = f"{what} version {version}, while the trainer was at version {step - 1}."
    return Cause("stale_weights", summary, SYNC_ADVICE, {"engine_version": version, "tensors": list(tensors)})


def examine_versions(case: Case) -> Cause | None:
    for version in case.older_versions():
        if case.accounts_for_gap(
            "Stale weights", f"all of {version}", case.reference_of(version).log_probs(case.probe)
        ):
            return stale(version.number, case.step)
    return None


def examine_tensors(case: Case) -> Cause | None:
    if (longest := max(t.targets[-1] for t in case.probe)) > LONGEST_FOR_GRADIENTS:
        case.notes.append(("Single tensors", f"Not tried: the gap begins only after {longest:,} tokens"))
        return None
    for version in case.older_versions():
        if fits := _stale_tensors(case, version):
            return _with_alternatives(stale(version.number, case.step, fits[0]), fits[1:])
    own = {name: parameter.data for name, parameter in case.reference.parameters.items()}
    damages: dict[str, Replacement] = {
        "all zeros": lambda name: torch.zeros_like(own[name]),
        "transposed": lambda name: own[name].mT if own[name].shape[-2:] == own[name].shape[-1:] * 2 else own[name],
    }
    for damage, replacement in damages.items():
        if fits := _search(case, "Damaged tensors", damage, replacement):
            summary = f"In the engine, {named(fits[0])} {'was' if len(fits[0]) == 1 else 'were'} {damage}."
            cause = Cause("damaged_weights", summary, SYNC_ADVICE, {"tensors": fits[0], "damage": damage})
            return _with_alternatives(cause, fits[1:])
    return None


def _with_alternatives(cause: Cause, others: list[list[str]]) -> Cause:
    """Log-probs cannot tell which of two matrices in a row is zero, for example."""
    also = f" The same in {' or in '.join(map(named, others))} would give these log-probs too." * bool(others)
    return replace(cause, summary=cause.summary + also, facts=cause.facts | {"alternatives": others})


def _stale_tensors(case: Case, version: Version) -> list[list[str]]:
    older = case.reference_of(version).parameters
    return _search(case, "Stale tensors", f"at version {version.number}", lambda name: older[name].data)


@contextlib.contextmanager
def holding(reference: Reference, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    own = {name: reference.parameters[name].data for name in tensors}
    try:
        for name, tensor in tensors.items():
            reference.parameters[name].data = tensor.contiguous()
        yield
    finally:
        for name, tensor in own.items():
            reference.parameters[name].data = tensor


def _search(case: Case, kind: str, state: str, replacement: Replacement) -> list[list[str]]:
    """The smallest sets of tensors whose replacement gives the engine's log-probs, the closest first.

    Each round adds the group that helps most.
    """
    reference, found, log_probs = case.reference, list[str](), case.probe_log_probs

    def replacing(names: list[str]) -> contextlib.AbstractContextManager[None]:
        return holding(reference, {name: replacement(name) for name in names})

    for _ in range(ROUNDS):
        with replacing(found):
            groups = _likeliest_groups(case, replacement, engine_minus(log_probs, case.probe))
        tried, fits = [], list[tuple[Gap, list[str]]]()
        for names in (found + group for group in sorted(groups, key=len)):
            if fits and len(names) > len(fits[0][1]):
                break
            with replacing(names):
                tried.append((names, reference.log_probs(case.probe)))
            if case.accounts_for_gap(kind, f"{named(names)} {state}", tried[-1][1]):
                fits.append((case.probe_gap(tried[-1][1]), names))
        if fits:
            return [names for _, names in sorted(fits)]
        best = min(tried, key=lambda trial: case.probe_gap(trial[1]), default=None)
        if not best or case.probe_gap(best[1]).mean > 0.8 * case.probe_gap(log_probs).mean:
            break
        found, log_probs = best
    return []


def _groups(names: list[str]) -> list[list[str]]:
    """Each tensor, each layer, each kind of tensor or module in all layers, and the embedding with the head."""
    groups = defaultdict(list)
    for name in names:
        kind, layer = re.sub(r"\.\d+\.", ".N.", name), re.match(r".*?\.\d+\.", name)
        module = re.match(r".*?\.N\.\w+", kind)
        ends = "ends" * ("embed_tokens" in name or "lm_head" in name)
        for key in {name, kind, kind.rpartition(".")[0], layer and layer[0], module and module[0], ends}:
            groups[key].append(name)
    return sorted(map(list, {tuple(members) for key, members in groups.items() if key}))


def _likeliest_groups(case: Case, replacement: Replacement, residual: list[Floats]) -> list[list[str]]:
    """The groups whose replacement, to first order, does most nearly to the log-probs what is missing.

    Pairs are ranked too: training gives all tensors similar effects, so a wrong one may fit better than either of two
    right ones. Some are ranked by angle alone, since the first order does not give the size of a large change.
    """
    wanted, effects = first_order_effects(case.reference, case.probe, replacement, residual)
    if not effects:
        return []
    names, groups = list(effects), _groups(list(effects))
    of_groups = np.stack([sum(effects[name] for name in group) for group in groups])
    by_angle = np.argsort(-(of_groups @ wanted) / (np.linalg.norm(of_groups, axis=1) + 1e-30))[:TRIALS]
    by_distance = np.argsort(np.linalg.norm(of_groups - wanted, axis=1))[: TRIALS // 2]
    singles = np.stack(list(effects.values()))
    distances = torch.cdist(torch.tensor(wanted - singles), torch.tensor(singles)).numpy()
    pairs = np.transpose(upper := np.triu_indices(len(names), 1))[np.argsort(distances[upper])[: TRIALS // 2]]
    likeliest = [groups[at] for at in (*by_angle, *by_distance)] + [[names[at] for at in pair] for pair in pairs]
    return list(map(list, dict.fromkeys(map(tuple, likeliest))))
