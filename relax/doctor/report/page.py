"""Gathers what the report shows, and fills the template."""

import base64
import hashlib
import re
import time
from collections.abc import Iterable
from functools import partial
from importlib.resources import files

import jinja2
from markupsafe import Markup

from relax import __version__
from relax.config.settings import Settings
from relax.doctor.diagnosis import diagnose
from relax.doctor.report.charts import Axis, Chart, draw, step_axis
from relax.doctor.report.evaluations import changes_by_set
from relax.doctor.report.samples import card_of, choose_samples, preview_urls
from relax.doctor.report.sources import draw_sources, reward_chart
from relax.record import Run, sources, summary, text
from relax.record.layout import Row, flatten, plain

MAX_EVENTS = 300
MAX_CURVES = 4
_CURVES = ("reward_mean", r"eval\..*\.reward_mean")

# A metric goes under the first title whose pattern it matches, in the order of the patterns.
_GROUPS = {
    "Reward": (r"eval\..*reward_mean", r"eval\..*", r"reward_component\..*", "pass@.*"),
    "Policy": ("entropy_mean", "kl_mean", "clip_fraction", "logprob_gap_max", "staleness_mean"),
    "Learning signal": (
        "reward_std",
        "zero_variance_group_frac",
        "adv_std",
        "reward_fault_frac",
        "value_loss",
        "value_expl.*",
    ),
    "Optimization": ("loss", "grad_norm", "lr", "weight_update_ratio"),
    "Responses": ("completion_len_mean", "truncation_rate", "repetition_rate", "eos_rate"),
}
_TILES = {"reward_mean": "Reward", "entropy_mean": "Entropy", "kl_mean": "KL", "completion_len_mean": "Response tokens"}


def render(run: Run, *, samples: bool = True) -> str:
    """The report's HTML. Without `samples` it holds no prompt, response, label, metadata or preview."""
    diagnosis = diagnose(run)
    x = step_axis(run.columns()["step"])
    charts = _charts(run, x)
    falling = [name for finding in diagnosis.findings for name in finding.sources]
    mix = draw_sources(run, x, falling)
    evidence = charts | {sources.REWARD + name: chart for name in falling[:4] if (chart := reward_chart(run, name, x))}
    curves = (_matching(charts, _CURVES) or _matching(charts, ["loss", r"eval\..*\.loss"]))[:MAX_CURVES]
    charts = {name: chart for name, chart in charts.items() if all(chart is not curve for curve in curves)}
    groups = {title: _matching(charts, patterns) for title, patterns in _GROUPS.items()}
    stages = ["step_time_s", "generation_time_s", "optimization_time_s", "sync_time_s"]
    timing = _matching(charts, [*stages, "tokens_per_s", "mfu"])
    placed = {chart.metric for group in (*groups.values(), timing) for chart in group}
    evaluations = changes_by_set(run, samples)
    shown, left_out = choose_samples(run, diagnosis.findings) if samples else ([], False)
    readings = {text.printable(name): chart.readings for name, chart in evidence.items()}
    readings |= {curve.key: curve.readings for overlay in (mix.overlays if mix else ()) for curve in overlay.curves}
    style, script = _asset("report.css"), _asset("report.js")
    return _template(run).render(
        run=run,
        status=run.status,
        model=summary.model_name(run),
        progress=summary.progress(run),
        tiles=_tiles(run),
        diagnosis=diagnosis,
        notes=list(dict.fromkeys([*diagnosis.notes, *run.problems])),
        serious=[finding for finding in diagnosis.findings if finding.severity != "info"],
        well_judged=len(diagnosis.not_judged) < 1.5 * diagnosis.judged,
        x=x,
        charts=evidence,
        curves=curves,
        mix=mix,
        evaluations=evaluations,
        groups={title: group for title, group in groups.items() if group},
        timing=timing,
        other_charts=[chart for name, chart in charts.items() if name not in placed],
        spent=summary.time_spent(run),
        with_samples=samples,
        samples_left_out=left_out,
        events=run.events(),
        max_events=MAX_EVENTS,
        settings=_settings(run),
        versions=flatten(run.versions),
        data={"samples": shown, "previews": preview_urls(run, shown), "readings": readings},
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        made=time.time(),
        version=__version__,
    )


def _charts(run: Run, x: Axis) -> dict[str, Chart]:
    """Sources have their own section, and a standard error is drawn around its score."""
    columns = {name: values for name, values in run.columns().items() if not name.startswith(sources.PREFIXES)}
    steps = columns.pop("step")
    errors = summary.standard_errors(run)
    for name in ("timestamp", *errors.values()):
        columns.pop(name, None)
    for name, vector in run.vectors().items():
        columns |= {f"{name}.{i}": values for i, values in enumerate(vector.T[:32])}
    error_of = {name: run.columns()[error] for name, error in errors.items()}
    drawn = (draw(name, steps, values, x, error_of.get(name)) for name, values in columns.items())
    return {chart.metric: chart for chart in drawn if chart}


def _asset(name: str) -> str:
    return files("relax.doctor.report").joinpath(name).read_text(encoding="utf-8")


def _template(run: Run) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {
        "number": text.number,
        "duration": text.duration,
        "moment": text.moment,
        "text": text.as_text,
        "details": summary.event_details,
        "sample": partial(card_of, run),
        "flags": _flags_as_code,
    }
    return environment.get_template("report.html")


def _flags_as_code(sentence: str) -> Markup:
    pieces = re.split(r"(`[^`]+`|--[a-z][a-z0-9-]+)", sentence)
    code = Markup("<code>{}</code>")
    return Markup("").join(code.format(part.strip("`")) if i % 2 else part for i, part in enumerate(pieces))


def _matching(charts: dict[str, Chart], patterns: Iterable[str]) -> list[Chart]:
    names = dict.fromkeys(name for pattern in patterns for name in charts if re.fullmatch(pattern, name))
    return [charts[name] for name in names]


def _tiles(run: Run) -> list[tuple[str, summary.Trend]]:
    heldout = {name: f"Reward on {name[5:-12]}" for name in summary.heldout_rewards(run)[:2]}
    titles = {"reward_mean": ""} | heldout | _TILES
    return [(title, trend) for name, title in titles.items() if (trend := summary.trend(run, name))][:5]


def _settings(run: Run) -> dict[str, Row]:
    """Separates the settings that differ from their defaults from the rest, if this is a Relax run."""
    if "hf_checkpoint" not in run.settings:
        return {"chosen": {}, "rest": flatten(run.settings)}
    defaults = {name: field.get_default(call_default_factory=True) for name, field in Settings.model_fields.items()}
    usual = {name: value for name, value in run.settings.items() if name in defaults and value == plain(defaults[name])}
    chosen = {name: value for name, value in run.settings.items() if name not in usual}
    return {"chosen": flatten(chosen), "rest": flatten(usual)}
