"""Small jobs for the tests to submit: python stand_ins.py NAME [ARGUMENTS]."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

from relax.jobs import diagnostics, ownership, visibility
from relax.jobs.connection import connect


def report(**facts):
    print(f"\nFACTS {json.dumps(facts)}", flush=True)


def serve_hello(name, port, variables=None):
    from ray import serve

    @serve.deployment(ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": variables or {}}})
    def hello():
        print(f"hello from {name}")
        return os.environ["HOME"]

    serve.start(http_options={"port": int(port)})
    serve.run(hello.bind(), name=name, route_prefix=f"/{name}")
    return f"http://127.0.0.1:{port}/{name}"


def start_engines():
    """On each node, an actor whose child outlives it and renames itself, as SGLang's scheduler does."""
    import ray

    @ray.remote(num_cpus=0, runtime_env={"env_vars": ownership.owner_environment()})
    class Engine:
        def start(self):
            print("engine of", os.environ["RELAX_OWNER"])
            diagnostics.enable_in_train_actor()
            server = "import ray, time; ray._raylet.setproctitle('sglang::scheduler'); time.sleep(3600)"
            return subprocess.Popen(["setsid", "--fork", sys.executable, "-c", server]).wait()

    engines = [Engine.options(resources={f"node:{node['NodeManagerAddress']}": 0.01}).remote() for node in ray.nodes()]
    ray.get([engine.start.remote() for engine in engines])
    return engines


def tenant(port=None):
    """Holds one of everything that a run holds, and waits to be killed."""
    import ray

    with connect(None):
        group = ownership.owned_name("actor")
        ray.get(ray.util.placement_group([{"CPU": 0.1}], name=group, lifetime="detached").ready())
        engines = start_engines()
        app = ownership.owned_name("rollout")
        url = port and serve_hello(app, port, ownership.owner_environment())
        report(pid=os.getpid(), group=group, app=app, url=url, mark=ownership.owner_environment(), engines=len(engines))
        time.sleep(3600)


def stranger(port):
    """Someone else's job, with names that look like ours."""
    import ray

    ray.init()
    ray.get(ray.util.placement_group([{"CPU": 0.1}], name="relax-actor", lifetime="detached").ready())
    report(url=serve_hello("relax-rollout", port))


def private(port):
    """Uses a private cluster twice, the first time with Serve, and calls Ray once in between."""
    import ray
    from ray import serve

    seen = {"tokens": []}
    before = dict(os.environ)
    with connect(None, num_gpus=3) as connection:
        seen["tokens"].append(connection.token)
        seen["gpus"] = ray.cluster_resources()["GPU"]
        app = ownership.owned_name("rollout")
        seen["home"] = urllib.request.urlopen(serve_hello(app, port)).read().decode()
        handle = serve.get_app_handle(app)
        assert handle.remote().result() == seen["home"]
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        seen["listening"] = [c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"]
        # As on a busy machine, the handle's thread falls behind, with the answer to a poll waiting for it.
        handle._router.event_loop.call_soon_threadsafe(time.sleep, 1)
        time.sleep(0.2)
    time.sleep(1)
    try:
        ray.get_actor("late")
    except Exception as error:
        seen["late"] = {"refused": isinstance(error, ray.exceptions.RaySystemError), "joined": ray.is_initialized()}
    with connect(None) as connection:
        seen["tokens"].append(connection.token)
        seen["again"] = ray.get(ray.remote(lambda: 42).remote())
    changed = [name for name in before | dict(os.environ) if before.get(name) != os.environ.get(name)]
    report(**seen, changed=changed, children=len(psutil.Process().children(recursive=True)))


def private_until_told():
    import ray

    with connect(None):
        engines = start_engines()
        report(folder=ray._private.worker.global_worker.node.temp_dir, engines=len(engines))
        sys.stdin.readline()
        raise ValueError("as a failing run does")


def look(readable, run_dir):
    import ray

    with connect(None):
        visibility.verify_paths([node["NodeID"] for node in ray.nodes()], {"the model": readable}, Path(run_dir))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
