"""Runs a function on every rank of a trainer, by default Megatron's, each in a process of its own."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import secrets
import socket
import traceback
from multiprocessing.connection import wait

from relax.backends.megatron.environment import environment
from relax.backends.protocols import Rank
from relax.config.settings import Settings
from tests import forked


def _serve(pipe, work, arguments, settings, rank):
    gc.freeze()  # A collection would copy every page that the fork shares.
    os.environ.update(environment(settings), NCCL_SOCKET_IFNAME="lo")
    try:
        import torch

        from relax.backends.factory import make_trainer
        from relax.backends.learner import Learner

        torch.set_num_threads(1)
        outcome = work((Learner if work is train_steps else make_trainer)(settings, rank), *arguments)
    except Exception as error:
        outcome = error
        error.add_note(traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))  # Plain pickle copies tensors; the pipe's own would share them.
    pipe.recv()


def _free_port():
    """Below the range from which the kernel gives ports to other tests' connections."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(10_000))) as probe,
        ):
            return probe.getsockname()[1]


def on_ranks(work, *arguments, ranks=None, gpus=False, **options):
    """Returns what `work(trainer, *arguments)` gave on each rank, or raises the first failure."""
    settings = Settings(**{"train_backend": "megatron"} | options)
    ranks = ranks or settings.model_parallel_ranks
    context = multiprocessing.get_context("spawn") if gpus else forked.CONTEXT
    port = _free_port()
    pipes, processes, results = [], [], {}
    try:
        for index in range(ranks):
            ours, theirs = context.Pipe()
            rank = Rank(index, ranks, "127.0.0.1", port, f"cuda:{index}" if gpus else "cpu")
            process = context.Process(target=_serve, args=(theirs, work, arguments, settings, rank), daemon=True)
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, timeout=300)
            assert ready, "the ranks are stuck"
            for pipe in ready:
                results[pipe] = pickle.loads(pipe.recv_bytes())
                if isinstance(results[pipe], Exception):
                    raise results[pipe]
        return [results[pipe] for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def layout(tp=1, pp=1, cp=1, ep=1, etp=None, **others):
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        **others,
    }


# What the ranks do. It lives here because they import it by name, and a test module would bring pytest along.


def weights(trainer):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in trainer.named_weights()}


def calls(trainer, steps):
    """A step is a function of this module, or a method's name and its arguments, with a dict for any by keyword."""

    def call(name, *arguments):
        keywords = arguments[-1] if arguments and isinstance(arguments[-1], dict) else {}
        return getattr(trainer, name)(*arguments[: len(arguments) - bool(keywords)], **keywords)

    return [step(trainer) if callable(step) else call(*step) for step in steps]


def train_steps(learner, batch, folder=None):
    """Two steps, with a save and a load between them if there is a folder. Their metrics, and each model's weights."""
    metrics = [learner.train(batch, 1).metrics]
    if folder:
        import torch.distributed as dist

        learner.save(folder)
        learner.train(batch, 2)
        dist.barrier()
        learner.load(folder)
    metrics.append(learner.train(batch, 2).metrics)
    return metrics, [weights(model) for model in (learner.policy, learner.critic) if model]


def weights_while_offloaded(trainer):
    """On the CPU `offload` has nothing to gain and does nothing, so this goes through what it does on a GPU."""
    trainer._offload_tensors()
    held = sum(p.untyped_storage().nbytes() for p in trainer._policy.parameters())
    held += sum(p.main_grad.untyped_storage().nbytes() for p in trainer._ddp.params_with_grad)
    return held, weights(trainer)


def use_small_shards(trainer):
    from relax.backends.megatron import weights

    weights.SHARD_BYTES = 100_000


def in_parts(trainer, values, folder):
    """Sends and saves with a limit on what is joined at once. The weights, and the largest part of any experts."""
    from relax.backends.megatron import weights as module

    module.GATHERED_VALUES, gather, sizes = values, module.Weights.gather, []

    def counted(self, whole, *arguments):
        tensor = gather(self, whole, *arguments)
        sizes.append(tensor.numel() * (".experts." in whole.name))
        return tensor

    module.Weights.gather = counted
    trainer.save(folder)
    largest_saved = max(sizes)
    return weights(trainer), largest_saved, max(sizes)


def tokens_computed(trainer, batch):
    counts = []
    trainer._policy.decoder.register_forward_hook(lambda module, inputs, hidden: counts.append(len(hidden)))
    trainer.log_probs(batch)
    return sum(counts)


def gpu_bytes(trainer):
    import torch

    return torch.cuda.memory_allocated()


def fail_to_save_then_go_on(trainer, folder):
    use_small_shards(trainer)
    try:
        trainer.save(folder)
    except OSError as error:
        return str(error), weights(trainer)


def bytes_read(trainer):
    """By building another trainer like this one."""
    from relax.backends.tensor_files import TensorFiles

    read, counts = TensorFiles._block, []

    def counting(*arguments):
        counts.append((tensor := read(*arguments)).nbytes)
        return tensor

    TensorFiles._block = counting
    type(trainer)(trainer._settings, trainer._rank)
    return sum(counts)


def build_without_sinks(trainer):
    """As if the family's declaration had missed a part of the model."""
    from relax.backends.megatron.blocks import Attention

    declared = Attention.of
    Attention.of = lambda config, **features: declared(config, **features | {"sinks": False})
    type(trainer)(trainer._settings, Rank())
