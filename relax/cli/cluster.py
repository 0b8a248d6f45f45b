"""`relax cluster`: what the scripts in scripts/entrypoint/ call."""

import argparse
import os
import shlex

from relax.config.flags import Parser
from relax.jobs import launch, local, multinode, processes
from relax.jobs.client import Cluster

DESCRIPTION = (
    "Form a Ray cluster, or take it down. GCS_PORT (6379), DASHBOARD_PORT (8265), HOST_IP and NUM_GPUS override "
    "the defaults."
)


def cluster(arguments: list[str]) -> int:
    parser = Parser("relax cluster", DESCRIPTION, "relax cluster up")
    actions = parser.add_subparsers(dest="action", required=True, parser_class=Parser)

    def action(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary, example=example)

    up = action("up", "Start a head here, or reuse a live one, and print its address", "relax cluster up")
    up.add_argument("--exports", action="store_true", help="print the variables of a run script instead, for `eval`")
    action("down", "Take down the head that Relax started here, and nothing else", "GCS_PORT=6380 relax cluster down")
    join = action(
        "join",
        "On every pod: become head or worker. The head runs the script once all have joined",
        "MASTER_ADDR=pod-0 POD_NAME=pod-1 WORLD_SIZE=2 relax cluster join run.sh",
    )
    join.add_argument("script", metavar="RUN_SCRIPT")
    join.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed to the script")
    options = parser.parse_args(arguments)
    processes.exit_on_sigterm()
    if options.action == "join":
        run = launch.capture_only if os.environ.get("RELAX_CAPTURE_COMMAND") else multinode.join
        return run([options.script, *options.arguments])
    if options.action == "down":
        local.down()
        return 0
    address, _ = local.up()
    if options.exports:
        for name, value in launch.script_variables(Cluster(address), "local").items():
            print(f"export {name}={shlex.quote(value)}")
    else:
        print(address)
    return 0
