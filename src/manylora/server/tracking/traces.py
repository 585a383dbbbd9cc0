"""One OpenTelemetry span for each request, for `--otlp-traces-endpoint`.

A span is made when its request has ended, from what the log knows of it. Like the log, it never
holds a prompt, an answer or a key. A thread sends spans in batches, and drops them while the
collector is away, so no request waits for it.

Only this module needs the `otel` extra, and it is imported only if traces are wanted.
"""

import os
import time
from typing import Any

from aiohttp import web
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from manylora.server.http import printable
from manylora.server.tracking.request_log import LOG_ENTRY, LogEntry
from manylora.spec.errors import ManyloraError

_HTTP_PATH = "/v1/traces"
_EXPORT_SECONDS = 3  # for one batch with its retries, which is also how long a shutdown may wait


class Traces:
    def __init__(self, endpoint: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "manylora"}
        # This is not made the global provider, so that other libraries' spans do not go with ours.
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("manylora")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, request: web.Request, path: str, status: int, seconds: float) -> None:
        """Add the span of a request that has just ended. `path` is as its route declares it."""
        entry = request[LOG_ENTRY]
        end = time.time_ns()
        attributes = {
            "http.request.method": request.method,
            "http.route": path,
            "http.response.status_code": status,
            "gen_ai.latency.e2e": seconds,
            **_attributes_of(entry),
        }
        span = self._tracer.start_span(
            f"{request.method} {path}",
            context=self._propagator.extract(request.headers),  # the client's `traceparent`
            kind=SpanKind.SERVER,
            attributes={name: value for name, value in attributes.items() if value is not None},
            start_time=end - int(seconds * 1e9),
        )
        # By OpenTelemetry's conventions, a client's mistake is no error of the server's span.
        # A 424 is no such mistake: it says that generation failed after the request was accepted.
        is_refusal = 400 <= status < 500 and status != 424
        if entry.failure is not None and not is_refusal:
            span.set_status(StatusCode.ERROR, printable(entry.failure.reason))
        span.end(end)

    def close(self) -> None:
        """Send the spans that are left. It blocks."""
        self._provider.shutdown()


def _attributes_of(entry: LogEntry) -> dict[str, Any]:
    """The names are those of OpenTelemetry's conventions, and vLLM's for what those lack."""
    attributes: dict[str, Any] = {
        # Bytes of a header that are not UTF-8 would make a whole batch fail to encode.
        "gen_ai.request.id": printable(entry.ensure_id()[:300]),
        "gen_ai.request.model": entry.model,
        "manylora.tenant": entry.tenant,
        "error.type": entry.failure and entry.failure.error,
    }
    usage = entry.usage
    if usage is not None:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.generated_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.response.finish_reasons": usage.finish,
            "gen_ai.latency.time_in_queue": usage.queue_seconds,
            "gen_ai.latency.time_to_first_token": usage.first_token_seconds,
            "manylora.adapters": usage.adapters,
            "manylora.adapter_digests": usage.digests,
        }
    return attributes


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM the protocol is gRPC, unless the standard variable or the URL says HTTP."""
    by_url = "http/protobuf" if endpoint.endswith(_HTTP_PATH) else "grpc"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or by_url
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        is_plain = not endpoint.startswith("https://")
        return over_grpc.OTLPSpanExporter(endpoint, insecure=is_plain, timeout=_EXPORT_SECONDS)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    raise ManyloraError(
        f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is {protocol!r}; it must be grpc or http/protobuf."
    )
