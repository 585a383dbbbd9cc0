"""The load generator and its figures, against a scripted server on loopback."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from manylora.bench.http_client import HttpClient
from manylora.bench.load import Trace, drive
from manylora.bench.report import summarize, table
from manylora.bench.workload import Workload
from tests.support.deadlines import run_async

TOKEN = {"choices": [{"text": "x"}]}
LAST = {"choices": [{"text": "x", "finish_reason": "length"}]}
CLOSING = {"choices": [{"text": "", "finish_reason": "length"}]}
EMPTY = {"choices": [{"text": ""}]}


def usage(tokens, prompt=4):
    return {"choices": [], "usage": {"completion_tokens": tokens, "prompt_tokens": prompt}}


def run(handler, adapters=(), **fields):
    workload = Workload(**{"requests": 1, "input_len": 4, "output_len": 3} | fields)

    async def main():
        app = web.Application()
        app.router.add_post("/v1/completions", handler)
        async with (
            TestServer(app, host="127.0.0.1") as server,
            HttpClient(str(server.make_url("/v1")), "base", 50, "key") as remote,
        ):
            return await drive(remote, workload, adapters)

    return run_async(main(), 60)


async def stream(request, chunks):
    response = web.StreamResponse()
    await response.prepare(request)
    text = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\n\n"
    text = ": ping\n\ndata:\n\n" + text
    for start in range(0, len(text), 17):  # so that events straddle reads
        await response.write(text[start : start + 17].encode())
        await asyncio.sleep(0)
    return response


@pytest.mark.parametrize(
    ("chunks", "deliveries"),
    [
        ([TOKEN, TOKEN, LAST, usage(3)], 3),
        ([TOKEN, TOKEN, TOKEN, CLOSING], 3),
        ([TOKEN, LAST, usage(3)], 2),
        ([TOKEN, LAST], 2),
        ([EMPTY, TOKEN, TOKEN, LAST, usage(3)], 3),
        ([TOKEN, TOKEN, CLOSING, usage(3)], 3),
        ([TOKEN, CLOSING, usage(3)], 1),
        ([EMPTY, TOKEN, LAST, usage(3, prompt=5)], 3),
        ([EMPTY, EMPTY, EMPTY, CLOSING], 3),
    ],
)
def test_tokens_are_counted_however_they_are_chunked(chunks, deliveries):
    async def handler(request):
        return await stream(request, chunks)

    [trace] = run(handler)
    assert (trace.error, trace.tokens, len(trace.deliveries)) == (None, 3, deliveries)


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([TOKEN, {"error": {"message": "out of memory"}}], "out of memory"),
        ([TOKEN, TOKEN, TOKEN], "ended before"),
        ([TOKEN, LAST, usage(2)], "does not have 3 tokens"),
        ([TOKEN, LAST, usage(3, prompt=2)], "cut the prompt from 4 tokens to 2"),
        (["nonsense"], "ValidationError"),
        (None, "status 404: no such model"),
    ],
)
def test_failures_are_named(chunks, cause):
    async def handler(request):
        if chunks is None:
            return web.Response(status=404, text="no such model")
        return await stream(request, chunks)

    [trace] = run(handler)
    assert cause in trace.error


def test_a_server_that_does_not_stream_is_named():
    async def handler(request):
        return web.json_response(LAST)

    [trace] = run(handler)
    assert "application/json, not a stream" in trace.error


def test_a_closed_loop_keeps_exactly_its_concurrency_open():
    seen, counts, all_open = [], [0], asyncio.Barrier(128)

    async def handler(request):
        seen.append((request.headers["Authorization"], await request.json()))
        counts.append(counts[-1] + 1)
        await all_open.wait()
        counts.append(counts[-1] - 1)
        return await stream(request, [LAST])

    traces = run(handler, ["a", "b"] * 128, requests=256, concurrency=128, top_p=0.9)
    assert max(counts) == 128 and not any(trace.error for trace in traces)
    assert sorted(body["model"] for _, body in seen) == ["a"] * 128 + ["b"] * 128
    sent = {(key, body["top_p"], body["ignore_eos"], len(body["prompt"])) for key, body in seen}
    assert sent == {("Bearer key", 0.9, True, 4)}


def test_at_a_rate_requests_overlap_and_are_timed_from_when_they_were_due():
    all_open = asyncio.Barrier(5)

    async def handler(request):
        await all_open.wait()
        return await stream(request, [LAST])

    traces = run(handler, requests=5, rate=100)
    due = Workload(requests=5, input_len=4, output_len=3, rate=100).arrivals()
    assert [trace.start - traces[0].start for trace in traces] == pytest.approx(due, abs=1e-6)


def test_figures_leave_failed_requests_out():
    traces = [
        Trace("a", start=0, end=4, deliveries=[1, 2, 4], tokens=3),
        Trace("b", start=2, end=10, deliveries=[5, 10], tokens=3),
        Trace(None, start=0, end=9, deliveries=[9], tokens=1, error="broke"),
    ]
    report = summarize(Workload(requests=3, input_len=4, output_len=3), traces)
    assert (report.output_tokens_per_s, report.adapters_used) == (0.6, 2)
    assert (report.first_token_ms.p50, report.first_token_ms.max) == (2000, 3000)
    assert (report.inter_token_ms.p50, report.inter_token_ms.max) == (2000, 5000)
    assert (report.per_token_ms.mean, report.request_ms.mean) == (2000, 6000)
    assert "1 failed: broke" in table(report)
