"""Spans, as a collector on loopback receives them."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from manylora.spec.errors import ManyloraError

TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = "b7ad6b7169203331"


@contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


@contextmanager
def grpc_collector(exports):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(None)


def attributes(span):
    def plain(value):
        found = getattr(value, value.WhichOneof("value"))
        return [plain(each) for each in found.values] if hasattr(found, "values") else found

    return {pair.key: plain(pair.value) for pair in span.attributes}


@pytest.mark.parametrize("collector", [http_collector, grpc_collector])
def test_each_request_is_a_span_under_its_clients(tiny, collector, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exports = []
    body = {"model": "a", "prompt": "secret", "max_tokens": 3, "ignore_eos": True}
    with collector(exports) as url, tiny.listen(otlp_traces_endpoint=url) as server:
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "Authorization": "Bearer secret"}
        _, reply = server.fetch("/v1/completions", body, headers)
        server.fetch("/v1/completions", body | {"model": "nan"}, {"traceparent": "garbage"})
        server.fetch("/v1/models/absent", None, {"X-Request-Id": "\xff"})
        server.fetch("/v1/models", None, {"traceparent": f"00-{TRACE}-{PARENT}-00"})  # not sampled
        server.fetch("/health")
    assert b"secret" not in b"".join(export.SerializeToString() for export in exports)
    resources = [resource for export in exports for resource in export.resource_spans]
    assert attributes(resources[0].resource)["service.name"] == "manylora"
    good, failed, refused = (span for each in resources for span in each.scope_spans[0].spans)

    assert (good.trace_id.hex(), good.parent_span_id.hex()) == (TRACE, PARENT)
    assert (good.name, good.status.code) == ("POST /v1/completions", 0)
    found = attributes(good)
    assert found["gen_ai.request.id"] == reply["id"]
    assert found["manylora.adapter_digests"] == [reply["adapter_digest"]]
    assert found["gen_ai.usage.input_tokens"] == reply["usage"]["prompt_tokens"]
    assert found["gen_ai.usage.output_tokens"] == 3
    seconds = (good.end_time_unix_nano - good.start_time_unix_nano) / 1e9
    assert 0 < found["gen_ai.latency.time_to_first_token"] <= seconds

    assert (failed.status.code, failed.parent_span_id) == (failed.status.STATUS_CODE_ERROR, b"")
    assert attributes(failed)["error.type"] == "GenerationError"
    assert (refused.name, refused.status.code) == ("GET /v1/models/{name:.+}", 0)
    assert attributes(refused)["http.response.status_code"] == 404


def test_without_the_extra_the_launch_names_it(tiny, monkeypatch):
    monkeypatch.delitem(sys.modules, "manylora.server.tracking.traces", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    listening = tiny.listen(otlp_traces_endpoint="unused")
    with pytest.raises(ManyloraError, match=r"manylora\[otel\]"), listening:
        pass
