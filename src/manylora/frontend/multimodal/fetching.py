"""Downloads a prompt's images, from the hosts that `--image-host` allows and no others."""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_NEVER_ESCAPED = "%/:@?[]!$&'()*+,;="  # characters that stay as they are in a path or a query


class _FetchError(Exception):
    """Why a URL is not fetched, as a clause that `ImageFetcher.fetch` puts into its error."""


class ImageFetcher:
    """Fetches one prompt's URLs, which share its connections and its limits on time and bytes."""

    def __init__(self, hosts: Sequence[str], quotas: Quotas) -> None:
        self._hosts = hosts
        self._quotas = quotas
        self._seconds_left = quotas.max_fetch_seconds
        self._bytes_left = quotas.max_fetch_size
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def fetch(self, address: str, where: str) -> bytes:
        """The file at `address`. `where` is its place in the request, for errors."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._seconds_left
        try:
            async with asyncio.timeout_at(deadline):
                return await self._download(address)
        except TimeoutError:
            problem = f" within {self._quotas.max_fetch_seconds:g} seconds (--max-fetch-seconds)"
        except (_FetchError, aiohttp.ClientError, OSError, ValueError) as error:
            problem = f": {error!s:.300}"
        finally:
            self._seconds_left = deadline - clock()
        raise RequestError(f"{where} cannot be fetched{problem}.", "messages")

    async def _download(self, address: str) -> bytes:
        """Redirects are followed here and not by aiohttp, so that each one's host is checked."""
        url = self._allowed_url(address)
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # No compression, or a small download could unpack to far more than the limits.
                headers={"Accept-Encoding": "identity"},
                auto_decompress=False,
                timeout=aiohttp.ClientTimeout(),  # none, since `fetch` has the deadline
            )
        max_redirects = self._quotas.max_image_redirects
        for _ in range(max_redirects + 1):
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECT_STATUSES:
                    return await self._read_body(response)
                location = response.headers.get("Location", "")
                url = self._allowed_url(urljoin(str(url), location))
        raise _FetchError(f"it has more than {max_redirects} redirects")

    def _allowed_url(self, address: str) -> URL:
        """Parse an address, and refuse it unless its host and port are allowed."""
        url = _parse_as_written(address)
        for host in self._hosts:
            allowed = URL(f"{url.scheme}://{host}")  # without a port, it has the scheme's
            if (allowed.raw_host, allowed.port) == (url.raw_host, url.port):
                return url
        raise _FetchError(
            f"{url.host_port_subcomponent!r:.100} is not an allowed host (--image-host); "
            "send a data URL"
        )

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise _FetchError(f"its host answers with status {response.status}")
        quotas = self._quotas
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            self._bytes_left -= len(chunk)
            if len(data) > quotas.max_image_size:
                raise _FetchError(
                    f"it has more than {quotas.max_image_size} bytes (--max-image-size)"
                )
            if self._bytes_left < 0:
                raise _FetchError(
                    f"the prompt's URLs hold more than {quotas.max_fetch_size} bytes "
                    "(--max-fetch-size)"
                )
        return bytes(data)


def _parse_as_written(address: str) -> URL:
    """Parse an http(s) address, and keep the escapes in its path and query.

    `URL(address)` alone would undo needless escapes, and so break a signed URL.
    """
    url = URL(address)
    parts = urlsplit(address)
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise _FetchError("it is neither a data URL nor an http(s) one, and files are never read")
    path = quote(parts.path, _NEVER_ESCAPED)
    query = quote(parts.query, _NEVER_ESCAPED)
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )
