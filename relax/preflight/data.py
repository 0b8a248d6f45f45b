"""Checks each source and held-out set against its reward and its episodes, and describes them."""

from collections import Counter
from collections.abc import Iterator

from relax.config.episodes import EpisodeSettings
from relax.config.settings import Settings
from relax.data.mixture import Mixture, Prompts
from relax.data.prompts import PromptSet, row_rewards
from relax.preflight.features import check_episodes
from relax.preflight.stand_ins import MADE_UP
from relax.rewards.check import RewardCheck
from relax.training.plan import Report
from relax.training.task import naming


def check_sets(
    settings: Settings, sets: dict[str, PromptSet], held_out: bool, trains: bool = True
) -> dict[str, Report]:
    """The lines about each set's reward and episodes. `trains`: the sources' episodes are tried too."""
    own = settings.by_held_out_set() if held_out else settings.by_source()
    lines: dict[str, Report] = {name: [] for name in sets}
    if sets and settings.algorithm_spec.use_rollout:
        with RewardCheck(settings, own, row_rewards(sets)) as rewards:
            for name, prompts in sets.items():
                with naming(name, held_out, settings):
                    said = dict.fromkeys(rewards.describe(name, prompt) for prompt in prompts.with_each_reward())
                lines[name].append(("Reward", "; for some rows, ".join(said)))
    tried = {_episode_of(each) for each in settings.by_source().values()} if held_out and trains else ()
    for name, prompts in sets.items():
        with naming(name, held_out, settings):
            if _episode_of(own[name]) not in tried and (episodes := check_episodes(own[name], prompts.first())):
                lines[name].append(("Episodes", episodes))
    return lines


def _episode_of(settings: Settings) -> str:
    return settings.model_dump_json(include=set(EpisodeSettings.model_fields))


def describe_data(settings: Settings, prompts: Prompts, held_out: dict[str, PromptSet]) -> Iterator[tuple[str, str]]:
    draws = max(0, settings.num_rollout - settings.sft_warmup_steps) * settings.rollout_batch_size
    if settings.debug_train_only:
        return
    lines = check_sets(settings, prompts.sets, held_out=False)
    for name, each in prompts.sets.items():
        share = prompts.shares[name] if isinstance(prompts, Mixture) else 1
        if name:
            yield "Source", f"{name}: {share:.1%} of the prompts"
        yield "Data", f"{each.summary()} The run takes {share * draws / len(each):,.2f} epochs."
        yield "Files", each.files
        yield from lines[name]
    lines, shared = check_sets(settings, held_out, held_out=True), _also_in_training(prompts, held_out)
    for name, each in held_out.items():
        overlap = f"{shared[name]:,} of its prompts" if shared[name] else "None of its prompts"
        is_real = MADE_UP not in (own.files for own in (each, *prompts.sets.values()))
        overlap = f" {overlap} also stand in the training data." * is_real
        yield "Held out", f"{name}: {each.summary()}{overlap} From {each.files}"
        yield from lines[name] if settings.has_entries else ()


def _also_in_training(prompts: Prompts, held_out: dict[str, PromptSet]) -> dict[str, int]:
    """Memory holds only the held-out side."""
    counts = {name: Counter(each.questions()) for name, each in held_out.items()}
    wanted = {question for each in counts.values() for question in each}
    found = {q for each in prompts.sets.values() for q in each.questions() if q in wanted} if wanted else set()
    return {name: sum(each[question] for question in found) for name, each in counts.items()}
