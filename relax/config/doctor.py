"""When the doctor speaks, and whether it may stop the run."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, ValidationError, field_validator, model_validator

from relax.config.section import Section
from relax.errors import suggestion

Share = Annotated[float, Field(gt=0, le=1)]
Growth = Annotated[float, Field(gt=1)]


class Thresholds(Section):
    """Doctor thresholds"""

    min_steps: Annotated[int, Field(ge=4)] = 6
    """Steps needed before a trend is judged."""
    solved: Share = 0.8
    """A task is solved once the mean reward has risen to this share of the reward's range."""
    progress: PositiveFloat = 0.1
    """A run is still learning if its reward has lately gained this share of the reward's range."""
    halt_confidence: Share = 0.9
    """Confidence at which a critical finding halts the run, under --doctor-halt."""
    kl: PositiveFloat = 0.5
    """KL_BLOWUP: nats a token from the reference."""
    entropy_left: Share = 0.1
    """ENTROPY_COLLAPSE: share of its highest entropy that the policy has left."""
    length_growth: Growth = 2.0
    """REWARD_HACK_LENGTH: growth of the mean response, while the reward rises."""
    length_correlation: Share = 0.9
    """REWARD_HACK_LENGTH: correlation of reward with length at which a tenth more length is enough."""
    format_gain: Share = 0.4
    """FORMAT_GAMING: share of the format reward that was gained while the other components stood still."""
    clip_fraction: Share = 0.3
    """CLIP_SATURATION: share of tokens whose ratio is clipped."""
    uniform_groups: Share = 0.5
    """DEGENERATE_GROUPS: share of groups with one reward throughout."""
    advantage_left: Share = 0.1
    """ADV_COLLAPSE: share of their widest spread that the advantages have left."""
    value_loss_growth: Growth = 3.0
    """VALUE_DIVERGENCE: growth of the value loss over its lowest."""
    grad_spike: Growth = 15.0
    """GRAD_PATHOLOGY: gradient norm, as a multiple of the usual one."""
    update_ratio: PositiveFloat = 0.003
    """GRAD_PATHOLOGY: size of a step's update relative to the weights, in a run that does not learn."""
    truncation: Share = 0.4
    """TRUNCATION_STARVE: share of responses cut off at the limit."""
    repetition: Share = 0.35
    """REPETITION_SPIRAL: repetition rate."""
    reward_std_left: Share = 0.1
    """REWARD_STD_DEATH: share of their widest spread that the rewards have left."""
    kl_asymmetry: Growth = 4.0
    """REF_POLICY_DRIFT_ASYMMETRY: KL at one position, as a multiple of that at the others."""
    slowdown: Growth = 1.5
    """THROUGHPUT_ROT: growth of a step's time."""
    straggler_lag: Share = 0.15
    """STRAGGLER: share of its time that a rank or an engine takes more than its peers."""
    logprob_gap_float32: PositiveFloat = 0.002
    """LOGPROB_DRIFT: mean gap between engine and trainer in float32. The largest gap may be 20 times this."""
    logprob_gap_half: PositiveFloat = 0.05
    """LOGPROB_DRIFT: the same in any other dtype."""
    staleness_used: Share = 0.9
    """STALENESS_SATURATED: mean staleness, as a share of its bound."""
    grader_faults: Share = 0.05
    """GRADER_FAILING: share of samples that could not be scored."""
    heldout_drop: PositiveFloat = 0.08
    """HELDOUT_DIVERGENCE: fall of a held-out reward, as a share of the reward's range."""
    source_drop: PositiveFloat = 0.1
    """SOURCE_REGRESSION: fall of one source's reward, as a share of that reward's range."""

    @model_validator(mode="before")
    @classmethod
    def _names_exist(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"there is no doctor threshold {name!r}.{suggestion(str(name), cls.model_fields)}")
        return given


class DoctorSettings(Section):
    """Doctor"""

    doctor_halt: bool = False
    """Stop at a confident critical finding, and keep the last checkpoint from before its onset."""
    doctor_thresholds: dict[str, float] = {}
    """Thresholds to override, such as {"kl": 1.0}. `relax doctor --list-thresholds` prints them all."""

    @field_validator("doctor_thresholds")
    @classmethod
    def _thresholds_are_valid(cls, given: dict[str, float]) -> dict[str, float]:
        read_thresholds(given)
        return given


def read_thresholds(overrides: Any) -> Thresholds:
    """Raises `ValueError` with one plain sentence about the first bad entry."""
    try:
        return Thresholds.model_validate(overrides)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise ValueError(first["msg"].removeprefix("Value error, ")) from None
        raise ValueError(f"doctor threshold {first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None
