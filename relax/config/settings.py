"""All settings of a run, as one flat, frozen object."""

from relax.config.asynchrony import AsyncSettings, FaultSettings
from relax.config.core import (
    AlgorithmSettings,
    CheckpointSettings,
    EvaluationSettings,
    ModelSettings,
    OptimizerSettings,
    SamplingSettings,
    SizeSettings,
)
from relax.config.data import DataSettings
from relax.config.doctor import DoctorSettings
from relax.config.megatron import MegatronSettings
from relax.config.placement import PlacementSettings
from relax.config.recording import RecordingSettings
from relax.config.rewards import RewardSettings
from relax.config.sglang import SGLangSettings


class Settings(
    ModelSettings,
    DataSettings,
    RewardSettings,
    SizeSettings,
    SamplingSettings,
    AlgorithmSettings,
    OptimizerSettings,
    EvaluationSettings,
    CheckpointSettings,
    PlacementSettings,
    AsyncSettings,
    FaultSettings,
    RecordingSettings,
    DoctorSettings,
    MegatronSettings,
    SGLangSettings,
):
    """Users' functions receive this as `args`. A part that needs one section asks for that section's type."""
