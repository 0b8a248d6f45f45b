"""The penalties for a truncated, a too short and an overlong response."""

from relax.config.settings import Settings


def length_penalty(settings: Settings, length: int, truncated: bool) -> float:
    limit = settings.rollout_max_response_len * (settings.max_turns if settings.drivers else 1)
    buffer = min(limit, settings.overlong_buffer_len or max(1, limit // 5))
    overlong = min(1.0, max(0.0, (length - (limit - buffer)) / buffer))
    short = length < settings.min_response_len
    return (
        settings.missing_eos_penalty * truncated
        + settings.short_response_penalty * short
        + settings.overlong_penalty * overlong
    )
