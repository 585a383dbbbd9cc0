"""HTTPS, from the `--ssl-` flags."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from manylora.spec.errors import ManyloraError
from manylora.spec.options import ServerOptions

logger = logging.getLogger("manylora")


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """The listener's TLS settings, or None for plain HTTP."""
    if options.ssl_certfile is None:
        return None
    # Unlike `create_default_context`, this can never come to trust the system's authorities.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _blaming("--ssl-certfile, --ssl-keyfile or --ssl-keyfile-password"):
        # Without a password, OpenSSL would ask the terminal for one, and a service would hang.
        password = options.ssl_keyfile_password or ""
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password)
    if options.ssl_ciphers is not None:
        with _blaming("--ssl-ciphers"):
            context.set_ciphers(options.ssl_ciphers)
    if options.ssl_ca_certs is not None:
        with _blaming("--ssl-ca-certs"):
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_cert_reqs != ssl.CERT_REQUIRED:
            logger.warning("Clients without a certificate are let in; --ssl-cert-reqs 2 stops them")
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    return context


@contextmanager
def _blaming(flags: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # `ssl.SSLError` is an `OSError`
        raise ManyloraError(f"cannot set up TLS: {error}. Check {flags}.") from error
