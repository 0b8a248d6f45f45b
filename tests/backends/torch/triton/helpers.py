import torch

from relax.backends.protocols import Rank
from relax.backends.torch.engine import TorchEngine
from relax.backends.torch.trainer import TorchTrainer
from relax.config.settings import Settings

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def triton_trainer(model, **settings):
    settings = Settings(hf_checkpoint=model, **{"kernels": "triton", "dtype": "float32"} | settings)
    return TorchTrainer(settings, Rank(device=DEVICE.type))


def triton_engine(model, **settings):
    settings = Settings(hf_checkpoint=model, **{"kernels": "triton", "dtype": "float32"} | settings)
    return TorchEngine(settings, int(DEVICE.type == "cuda"))


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(DEVICE, dtype)
