"""The router's choices, with engines that are plain coroutines. Real ones are in the other tests of this folder."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from fastapi.testclient import TestClient
from ray.exceptions import RayError

from relax.backends.protocols import Request, Sampling
from relax.errors import RelaxError
from relax.rollout.openai_api import AgentSessions
from relax.runtime.ray.registry import Member, Registry
from relax.runtime.ray.router import Router, generate
from relax.runtime.ray.routes import cluster_routes


def reference(value):
    """Stands in for an object reference."""
    (future := asyncio.get_running_loop().create_future()).set_result(value)
    return future


async def lost():
    raise RayError("its node is gone")


class Pool:
    def __init__(self, monkeypatch):
        monkeypatch.setattr("ray.put", reference)
        self.router, self.registry = Router("unused"), Registry()

    def add(self, name, gate=None, broken=False, losses=0):
        lose = iter(range(losses))

        async def answer(requests):
            if gate:
                await gate.wait()
            if broken:
                raise RayError("out of order")
            groups = [[(name, request.tokens[0])] * len(request.seeds) for request in requests]
            return reference(groups) if next(lose, None) is None else lost()

        actor = SimpleNamespace(generate=SimpleNamespace(remote=answer))
        member = self.registry.members[name] = Member(name, len(self.registry.members), None, actor)
        return member

    def ask(self, *groups):
        requests = [Request([mark], list(range(samples)), Sampling(10)) for mark, samples in groups]
        return asyncio.create_task(
            generate(
                lambda method, *arguments: getattr(self.router, method)(*arguments),
                self.registry,
                mock.Mock(),
                requests,
            )
        )


@pytest.fixture
def pool(monkeypatch):
    return Pool(monkeypatch)


def test_each_group_goes_whole_to_the_least_loaded_engine(pool):
    async def scenario():
        pool.add("a", gate := asyncio.Event())
        pool.add("b")
        pool.add("c").draining = True
        busy = pool.ask((0, 5))
        await asyncio.sleep(0)
        later = pool.ask(*((mark, 2) for mark in (1, 2, 3, 4)))
        await asyncio.sleep(0)
        gate.set()
        return await busy + await later, dict(await pool.router.loads())

    groups, loads = asyncio.run(scenario())
    assert groups == [[("a", 0)] * 5, [("b", 1)] * 2, [("b", 2)] * 2, [("b", 3)] * 2, [("a", 4)] * 2]
    assert loads == {"a": 0, "b": 0}


def test_requests_of_a_failed_engine_wait_for_the_next_one(pool):
    async def scenario():
        broken, answer = pool.add("a", broken=True), pool.ask((7, 1))
        await broken.gone.wait()
        pool.add("b")
        return broken.fault, await answer

    assert asyncio.run(scenario()) == ("out of order", [[("b", 7)]])


def test_answers_lost_on_their_way_are_asked_for_again_but_not_for_ever(pool, monkeypatch):
    async def scenario(losses):
        pool.add("a", losses=losses)
        return await pool.ask((0, 1), (1, 1))

    monkeypatch.setattr("relax.runtime.ray.router.ATTEMPTS", 3)
    assert asyncio.run(scenario(2)) == [[("a", 0)], [("a", 1)]]
    with pytest.raises(RelaxError, match="keep being lost: its node is gone"):
        asyncio.run(scenario(100))


def test_every_route_refuses_a_caller_without_the_token(tmp_path):
    async def describe():
        return []

    roles = {"trainers": SimpleNamespace(status={}), "engines": SimpleNamespace(describe=describe)}
    app = cluster_routes(SimpleNamespace(sessions=AgentSessions(), **roles), tmp_path, "a" * 64)
    routes = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]

    def status(method, path, token):
        url = path.replace("{episode}", "0")
        return TestClient(app).request(method, url, headers={"Authorization": f"Bearer {token}"}).status_code

    assert len(routes) == 7
    for route in routes:
        assert [status(*route, token) for token in ("", "b" * 64)] == [401, 401]
        assert status(*route, "a" * 64) in ((401,) if "episodes" in route[1] else (200, 400))
