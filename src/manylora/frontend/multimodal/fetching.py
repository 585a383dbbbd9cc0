"""Downloads a prompt's images, from the hosts that the operator allows and no others."""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

_REDIRECTS = (301, 302, 303, 307, 308)
_VERBATIM = "%/:@?[]!$&'()*+,;="


class _Refusal(Exception):
    pass


class Fetcher:
    """One prompt's URLs share its connections, and its limits on time and bytes."""

    def __init__(self, hosts: Sequence[str], quotas: Quotas) -> None:
        self._hosts, self._quotas = hosts, quotas
        self._seconds_left, self._bytes_left = quotas.max_fetch_seconds, quotas.max_fetch_size
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def fetch(self, address: str, where: str) -> bytes:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._seconds_left
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(address)
        except TimeoutError:
            problem = f" within {self._quotas.max_fetch_seconds:g} seconds (--max-fetch-seconds)"
        except (_Refusal, aiohttp.ClientError, OSError, ValueError) as error:
            problem = f": {error!s:.300}"
        finally:
            self._seconds_left = deadline - clock()
        raise RequestError(f"{where} cannot be fetched{problem}.", "messages")

    async def _follow(self, address: str) -> bytes:
        url, most = self._allowed(address), self._quotas.max_image_redirects
        self._session = self._session or aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(),  # none of its own
        )
        for _ in range(most + 1):
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS:
                    return await self._read(response)
                url = self._allowed(urljoin(str(url), response.headers.get("Location", "")))
        raise _Refusal(f"it has more than {most} redirects")

    def _allowed(self, address: str) -> URL:
        url = _as_written(address)
        for allowed in (URL(f"{url.scheme}://{host}") for host in self._hosts):
            if (allowed.raw_host, allowed.port) == (url.raw_host, url.port):
                return url
        raise _Refusal(
            f"{url.host_port_subcomponent!r:.100} is not an allowed host (--image-host); "
            "send a data URL"
        )

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise _Refusal(f"its host answers with status {response.status}")
        data, quotas = bytearray(), self._quotas
        async for chunk in response.content.iter_any():
            data += chunk
            self._bytes_left -= len(chunk)
            if len(data) > quotas.max_image_size:
                raise _Refusal(f"it has more than {quotas.max_image_size} bytes (--max-image-size)")
            if self._bytes_left < 0:
                raise _Refusal(
                    f"the prompt's URLs hold more than {quotas.max_fetch_size} bytes "
                    "(--max-fetch-size)"
                )
        return bytes(data)


def _as_written(address: str) -> URL:
    """`URL` would undo needless escapes in the path and the query, and so break a signature."""
    url, parts = URL(address), urlsplit(address)
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise _Refusal("it is neither a data URL nor an http(s) one, and files are never read")
    path, query = (quote(part, _VERBATIM) for part in (parts.path, parts.query))
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )
