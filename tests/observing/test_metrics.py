"""The Prometheus collector, through the real client's registry and parser."""

import os
import signal

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

import actorlite as al
from cast import LARGE, Worker
from support import freeze

ODD = 'a"b/c\nd\\n} 1 日本'


def scrape(registry):
    text = prometheus_client.generate_latest(registry).decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)
    return {(s.name, s.labels.get("name"), s.labels.get("route")): s.value for s in samples}


async def test_a_registry_gets_every_actors_figures_and_outlives_the_runtime():
    registry = prometheus_client.CollectorRegistry(auto_describe=True)
    registry.register(al.prometheus_collector())
    assert scrape(registry) == {("actorlite_up", None, None): 0}
    async with al.start():
        maker, reader = await al.options(name=ODD).spawn(Worker), await al.spawn(Worker)
        kept = maker.array()
        assert await reader.total(kept) == LARGE
        found = scrape(registry)
        assert found["actorlite_up", None, None] == found["actorlite_objects", ODD, None] == 1
        assert found["actorlite_stored_bytes", ODD, None] == 4 * LARGE
        assert found["actorlite_received_bytes_total", "Worker", "shm"] == 4 * LARGE
        assert found["actorlite_calls_ended_total", "Worker", None] == 2  # with __init__
        await freeze(pid := await reader.pid())
        try:
            found = scrape(registry)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert [found["actorlite_process_up", name, None] for name in (ODD, "Worker")] == [1, 0]
    assert scrape(registry) == {("actorlite_up", None, None): 0}
