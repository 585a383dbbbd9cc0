"""What a server and a cluster agree on when the server runs inside one of its replicas.

The replica passes clients' requests on to the server over loopback. Such a server treats every
caller as remote, and honours the two headers below. The cluster removes both from what it
exchanges with clients.
"""

from aiohttp import web

from manylora.server.errors import ErrorInfo

#: The environment variable that is set for such a server. The cluster chooses its value.
REPLICA_VARIABLE = "MANYLORA_REPLICA"
IN_CLUSTER = web.AppKey("in_cluster", bool)
#: The route that tells a replica whether its server is up.
HEALTH_PATH = "/health"

#: On a request: check the caller's key, answer 204 if it is accepted, and do nothing else.
ACCESS_CHECK_HEADER = "X-Manylora-Access-Check"
#: On a stream of events: percent-encoded, the bytes that end it with `REPLICA_ENDED` in its
#: dialect. The cluster sends them to the client if the server dies in mid-answer.
LAST_EVENTS_HEADER = "X-Manylora-Last-Events"

REPLICA_ENDED = ErrorInfo(
    503, "ServiceUnavailableError", "this request's replica has ended. Try again."
)
