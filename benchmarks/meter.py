"""A call's compile time, run time and compilation count, and the process's peak memory."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

_BACKEND_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"


def _compute_union_length(spans: list[tuple[float, float]]) -> float:
    """Return the length of the union of `spans`, which overlap when traces are nested."""
    length = latest_end = 0.0
    for start, end in sorted(spans):
        length += max(end - max(start, latest_end), 0)
        latest_end = max(latest_end, end)
    return length


def measure(call: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    """Return the metrics and result of `call`. Compile time includes tracing and lowering."""
    spans, events = [], []

    def record_span(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))
            events.append(event)

    def record_event(event: str, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_time_span_listener(record_span)
    jax.monitoring.register_event_listener(record_event)
    start_time = time.perf_counter()
    result = call()
    seconds, compile_seconds = time.perf_counter() - start_time, _compute_union_length(spans)
    jax.monitoring.unregister_event_time_span_listener(record_span)
    jax.monitoring.unregister_event_listener(record_event)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    metrics = {
        "compile s": compile_seconds,
        "run s": seconds - compile_seconds,
        "compiled": events.count(_BACKEND_COMPILE_EVENT) - events.count(_CACHE_HIT_EVENT),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6,
    }
    if device_memory := jax.local_devices()[0].memory_stats():
        metrics["device MB"] = device_memory["peak_bytes_in_use"] / 1e6
    return metrics, result
