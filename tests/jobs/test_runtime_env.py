import json
import os
from unittest import mock

import pytest

from relax.errors import UsageError
from relax.jobs import runtime_env
from relax.jobs.head import Node

HEAD, WORKER = Node("10.0.0.1", "a", True, 8, 0), Node("10.0.0.2", "b", False, 8, 0)


def build(variables, nodes=(HEAD, WORKER), new_launch=True):
    with mock.patch.dict(os.environ, variables, clear=True):
        return runtime_env.build(nodes, local=False, new_launch=new_launch)


@pytest.mark.parametrize(
    "name, value",
    [
        *[(name, "hush-hush") for name in ("HF_TOKEN", "HF_TOKEN_2", "WANDB_API_KEY", "AWS_ACCESS_KEY_ID")],
        *[(name, "hush-hush") for name in ("RAY_AUTH_TOKEN", "DB_PASSWORD", "GITHUB_PAT", "my_apikey")],
        ("HF_ENDPOINT", "https://me:hush-hush@mirror.example"),
        ("JUDGE", "https://judge.example/v1?api_key=hush-hush"),
        ("SERVER_FLAGS", "--tp 2 --api-key hush-flag"),
        ("HEADERS", "Authorization: Bearer hush-header"),
        ("DSN", "host=db password=hush-dsn"),
    ],
)
def test_a_secret_stays_out_even_if_named(name, value):
    assert "hush" not in json.dumps(build({name: value, "RELAX_FORWARD_ENV": name}))


@pytest.mark.parametrize(
    "name",
    ["NCCL_IB_PKEY", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "GLOO_SOCKET_IFNAME", "MAX_TOKENS", "MY_X"],
)
def test_other_variables_are_forwarded(name):
    assert build({name: "1", "RELAX_FORWARD_ENV": "MAX_TOKENS, MY_*"})["env_vars"][name] == "1"


@pytest.mark.parametrize(
    "nodes, master",
    [
        ([WORKER, HEAD], "10.0.0.1"),
        ([Node("127.0.0.1", "a", True, 8, 8), WORKER], "10.0.0.2"),
        ([HEAD, Node("10.0.0.9", "c", False, 8, 8)], "10.0.0.9"),
        ([Node("127.0.0.1", "a", True, 8, 0)], "127.0.0.1"),
    ],
)
def test_master_addr_comes_from_the_live_nodes(nodes, master):
    assert build({"MASTER_ADDR": "stale"}, nodes)["env_vars"]["MASTER_ADDR"] == master


def test_nodes_are_exempt_from_the_proxy_beside_what_was_already():
    variables = build({"NO_PROXY": ".corp"})["env_vars"]
    assert {".corp", "10.0.0.1", "10.0.0.2"} <= set(variables["no_proxy"].split(","))
    assert variables["no_proxy"] == variables["NO_PROXY"]


def test_a_run_script_can_add_to_the_entrypoints_json_and_keeps_its_mark():
    given = build({}) | {"pip": ["emoji"]}
    variables = {"RUNTIME_ENV_JSON": json.dumps(given)}
    assert build(variables, new_launch=False) == given
    assert build(variables)["env_vars"]["RELAX_LAUNCH_ID"] != given["env_vars"]["RELAX_LAUNCH_ID"]


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"RUNTIME_ENV_JSON": "{'a': 1}"}, "RUNTIME_ENV_JSON is not JSON"),
        ({"RUNTIME_ENV_JSON": '{"env_vars": []}'}, "must be a JSON object"),
        ({"WORKING_DIR": "/no/such/folder"}, "/no/such/folder, is not a folder"),
        ({"RELAX_FORWARD_ENV": "A=1"}, "not NAME=VALUE"),
    ],
)
def test_bad_input_is_named(variables, message):
    with pytest.raises(UsageError, match=message):
        build(variables)
