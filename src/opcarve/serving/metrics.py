"""What `/metrics` reports, in Prometheus's format. No label holds anything that a client chose."""

from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(frozen=True)
class ModelMetrics:
    """The metrics of one model."""

    steps: Counter
    prompt_tokens: Counter
    generated_tokens: Counter
    running_sequences: Gauge
    waiting_sequences: Gauge
    first_token_seconds: Histogram


class Metrics:
    """The metrics of one server."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_flight = Gauge("opcarve_requests_in_flight", "Requests that are not yet answered.", registry=registry)
        requests = Counter(
            "opcarve_requests",
            "Requests to a model's route. The status 499 says that the client left.",
            ["route", "model", "status"],
            registry=registry,
        )
        seconds = Histogram(
            "opcarve_request_seconds",
            "The time from a request's headers to the end of its answer.",
            ["route", "model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        by_model = ["model"]
        self._by_model = ModelMetrics(
            Counter("opcarve_steps", "Batches of texts, pictures or steps of the engine.", by_model, registry=registry),
            Counter("opcarve_prompt_tokens", "Tokens of prompts and of texts.", by_model, registry=registry),
            Counter("opcarve_generated_tokens", "Tokens of replies.", by_model, registry=registry),
            Gauge("opcarve_running_sequences", "Replies that are being generated.", by_model, registry=registry),
            Gauge("opcarve_waiting_sequences", "Replies that wait for their turn.", by_model, registry=registry),
            Histogram(
                "opcarve_first_token_seconds",
                "The time from queueing a reply to its first token.",
                by_model,
                buckets=_SECONDS,
                registry=registry,
            ),
        )

    def of_model(self, model: str) -> ModelMetrics:
        return ModelMetrics(*(metric.labels(model) for metric in vars(self._by_model).values()))

    def count_request(self, route: str, model: str, status: int, seconds: float) -> None:
        self._requests(route, model, status).inc()
        self._seconds(route, model).observe(seconds)
