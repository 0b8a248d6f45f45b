"""`relax plan`."""

import argparse
import json
from collections.abc import Callable

from relax.config.flags import Parser, parse_settings
from relax.config.settings import Settings
from relax.planning.report import as_json, as_text
from relax.planning.request import make_search, model_config, proposals
from relax.planning.step_time import Hardware
from relax.preflight.memory import probe
from relax.process import use_transformers_without_torch

MOST_GPUS, MOST_LAYOUTS = 16_384, 100


def _up_to(kind: type[float], most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            if 0 < kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        whole = "whole " * (kind is int)
        raise argparse.ArgumentTypeError(f"takes a {whole}number above 0 and up to {most:,}, but got {text!r}")

    return read


def _parser() -> Parser:
    parser = Parser(
        "relax plan",
        "Proposes layouts of a job that fit some GPUs, fastest first, as flags for relax train. It needs only the "
        "model's config. Give the job's own flags too, above all its lengths and its batch. A flag of the layout that "
        "you give, such as --colocate or --tensor-model-parallel-size, is kept.",
        "relax plan Qwen/Qwen3-32B --gpus 16 --gpu-memory-gb 80 --rollout-max-prompt-len 2048 \\\n"
        "  --rollout-max-response-len 8192 --rollout-batch-size 32 --n-samples-per-prompt 8",
        usage="%(prog)s MODEL --gpus N --gpu-memory-gb N [FLAGS]",
    )
    add, rate, (flops, memory, network) = parser.add_argument, _up_to(float, 10**9), Hardware()
    add("model", metavar="MODEL", help="A model's folder, its config.json, or its name on the hub.")
    add("--gpus", type=_up_to(int, MOST_GPUS), required=True, metavar="N", help="For the trainer and the engines.")
    add("--top", type=_up_to(int, MOST_LAYOUTS), default=3, metavar="N", help="The most layouts to print (default: 3).")
    add("--mean-response-len", type=rate, metavar="N", help="For the step time. Default: half of the limit.")
    for name, default, what in (
        ("--gpu-tflops", flops / 1e12, "TFLOP/s that a GPU sustains"),
        ("--gpu-bandwidth-tb", memory / 1e12, "TB/s that it reads from its memory"),
        ("--network-gb", network / 1e9, "GB/s that it sends to other nodes"),
    ):
        add(name, type=rate, default=default, metavar="N", help=f"{what} (default: {default:g}).")
    add("--json", action="store_true", help="Print one JSON object.")
    return parser


def plan(argv: list[str]) -> int:
    settings, options = parse_settings(argv, _parser(), Settings)
    probe.start(settings.train_backend if "train_backend" in settings.model_fields_set else "megatron")
    if not settings.trust_remote_code:
        use_transformers_without_torch()
    config = model_config(options.model, settings.trust_remote_code)
    hardware = Hardware(options.gpu_tflops * 1e12, options.gpu_bandwidth_tb * 1e12, options.network_gb * 1e9)
    search = make_search(settings, config, hardware, options.mean_response_len)
    found = proposals(search, options.gpus, options.top)
    print(json.dumps(as_json(search, found)) if options.json else as_text(search, found))
    return 0
