"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gpurt.llm import Engine

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]


class ServerMetrics(Collector):
    """What the server measures, in a registry that also reads the engine's counters when it is scraped."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"gpurt_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.time_to_first_token = histogram(
            "time_to_first_token", "From a request's arrival to a first token"
        )
        self.time_per_token = histogram("time_per_output_token", "A reply's mean time between tokens")
        self.reply_time = histogram("reply", "From a request's arrival to a reply's last token")
        self.pending = Gauge("gpurt_replies_pending", "Replies admitted and not yet sent", registry=registry)
        self.responses = Counter(
            "gpurt_responses", "Generation requests ended", ["status"], registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, meaning, value in [
            ("replies_running", "Replies in the engine's batch", stats.running),
            ("replies_waiting", "Replies in the engine's queue", stats.waiting),
            ("kv_blocks_used", "KV cache blocks that replies hold", stats.used_blocks),
            ("kv_blocks", "KV cache blocks in all", stats.total_blocks),
        ]:
            yield GaugeMetricFamily(f"gpurt_{name}", meaning, value)
        for name, meaning, value in [
            ("prompt_tokens", "Prompt tokens", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the KV cache", stats.cached_tokens),
            ("generated_tokens", "Tokens generated", stats.generated_tokens),
            ("drafted_tokens", "Tokens guessed by prompt lookup", stats.drafted_tokens),
            ("accepted_tokens", "Guessed tokens that were right", stats.accepted_tokens),
            ("steps", "Steps of the engine", stats.steps),
            ("preemptions", "Replies put back in the queue for want of blocks", stats.preemptions),
        ]:
            yield CounterMetricFamily(f"gpurt_{name}", meaning, value)
