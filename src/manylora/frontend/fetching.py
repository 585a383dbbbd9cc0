"""Downloads an image, from the hosts that the operator allows and no others."""

from collections.abc import Sequence

import aiohttp
from yarl import URL

from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

_REDIRECTS = (301, 302, 303, 307, 308)


class _Refusal(Exception):
    pass


async def fetch(address: str, where: str, hosts: Sequence[str], quotas: Quotas) -> bytes:
    """The caller limits the time."""
    try:
        return await _follow(URL(address), hosts, quotas)
    except (_Refusal, aiohttp.ClientError, OSError, ValueError) as error:
        raise RequestError(f"{where} cannot be fetched: {error!s:.300}.", "messages") from None


async def _follow(url: URL, hosts: Sequence[str], quotas: Quotas) -> bytes:
    _check(url, hosts)
    headers = {"Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
        for _ in range(quotas.max_image_redirects + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS:
                    return await _read(response, quotas.max_image_size)
                _check(url := url.join(URL(response.headers.get("Location", ""))), hosts)
    raise _Refusal(f"it has more than {quotas.max_image_redirects} redirects")


def _check(url: URL, hosts: Sequence[str]) -> None:
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise _Refusal("it is neither a data URL nor an http(s) one, and files are never read")
    for allowed in (URL(f"{url.scheme}://{host}") for host in hosts):
        if (allowed.raw_host, allowed.port) == (url.raw_host, url.port):
            return
    raise _Refusal(
        f"{url.host_port_subcomponent!r:.100} is not an allowed host (--image-host); "
        "send a data URL"
    )


async def _read(response: aiohttp.ClientResponse, most: int) -> bytes:
    if response.status != 200:
        raise _Refusal(f"its host answers with status {response.status}")
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > most:
            raise _Refusal(f"it has more than {most} bytes (--max-image-size)")
    return bytes(data)
