"""What an operator may choose about requests and replies. `settings.py` has the engine's choices.

Each field is a flag of `manylora serve`, whose help text is in `cli/`.
"""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from manylora.spec.errors import ManyloraError, ModelError
from manylora.spec.sampling import MAX_LOGPROBS, MAX_N, MAX_STOPS

DEFAULT_KEEP_VERSIONS = 5  # earlier versions of a name that a replace keeps
_CEILINGS = {
    "max_n": MAX_N,
    "max_logprobs": MAX_LOGPROBS,
    "max_stops": MAX_STOPS,
    "max_json_depth": 256,  # code that walks a body recursively must not run out of stack
}
_MAY_BE_ZERO = (
    "max_stops",
    "max_logprobs",
    "max_queued",
    "max_images",
    "max_frames",
    "max_image_redirects",
)


class Quotas(msgspec.Struct, frozen=True, kw_only=True):
    """The most that clients may ask for. Each field has a flag of the same name."""

    max_body_size: int = 16 * 2**20  # bytes
    max_upload_size: int = 16 * 2**30
    max_json_depth: int = 64
    max_n: int = 128
    max_prompts: int = 2048  # in one request over HTTP
    max_stops: int = 64
    max_logprobs: int = 100
    max_prompt_len: int | None = None  # tokens; None: what the context holds
    max_schema_size: int = 2**18  # characters of a schema, regex, grammar or list of choices
    max_compile_seconds: float = 5.0  # to compile a schema, regex, grammar or list of choices
    max_template_seconds: float = 2.0
    max_queued: int = 8192  # sequences that wait for their first token, over HTTP
    max_images: int = 64  # pictures and videos in one prompt
    max_frames: int = 256  # of a prompt's videos together
    max_image_size: int = 20 * 2**20  # bytes of one file
    max_image_pixels: int = 2**26
    max_prompt_pixels: int = 2**30  # of a prompt's pictures and frames together
    max_fetch_size: int = 64 * 2**20  # bytes from a prompt's URLs together
    max_fetch_seconds: float = 10.0  # for a prompt's URLs together
    max_image_redirects: int = 3

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            may_be_zero = name in _MAY_BE_ZERO
            if value is None or (may_be_zero and value == 0):
                continue
            ceiling = _CEILINGS.get(name, 2**62)
            if not 0 < value <= ceiling:
                flag = "--" + name.replace("_", "-")
                floor = "at least 0" if may_be_zero else "above 0"
                raise ManyloraError(f"{flag} is {value}; it must be {floor} and at most {ceiling}.")


class TextOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How text becomes tokens, and answers become messages."""

    tokenizer: str | None = None  # a folder or a hub id, if not the model's
    chat_template: str | None = None  # the template itself, in place of the base model's
    chat_template_kwargs: dict[str, Any] = {}  # a request's own win over these
    tool_format: str = "auto"  # or a name in frontend/structured/formats/
    reasoning: str = "auto"  # or such a name, or "none"
    truncate_prompts: bool = False  # cut a prompt that is too long, and do not refuse it
    image_hosts: tuple[str, ...] = ()  # from which images are fetched; each may have a port

    def __post_init__(self) -> None:
        for host in self.image_hosts:
            if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?", host):
                raise ManyloraError(f"--image-host is {host!r}; write it like cdn.example.com.")


def read_chat_template(source: str) -> str:
    """The Jinja template that `source` is, or that is in the file of this name."""
    if _is_jinja(source):
        return source
    if source.endswith(".json"):  # it would pass for Jinja, and put its quotes into every prompt
        raise ModelError(f"{source} is JSON. Save the text of its chat_template as a .jinja file.")
    try:
        template = Path(source).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"the chat template is neither a Jinja template nor a UTF-8 file: {error}."
        raise ModelError(message) from error
    if not _is_jinja(template):
        raise ModelError(f"{source} holds no Jinja template.")
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Where the HTTP server listens, who may do what, and the defaults of its routes."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = ()
    admin_api_key: str | None = None
    open_admin: bool = False  # without an admin key, whoever may generate may change adapters
    lora_roots: tuple[str, ...] = ()  # the folders from which a request may load by path
    # Every load replaces an adapter of the same name. An adapter may then also take the first of
    # the base model's served names, as prime-rl's does.
    load_inplace: bool = False
    fetch_adapters: bool = False  # LoRAX's routes load an unknown `adapter_id` on first use
    default_adapter: str | None = None  # for LoRAX's routes, when a request names none
    model_sampling: bool = True  # OpenAI's routes start from generation_config.json
    default_sampling: dict[str, Any] = {}  # fields of `Sampling` that win over that file
    priority: Literal["low_first", "high_first"] | None = None  # None: priorities are ignored
    incremental_streaming: bool = False  # SGLang's /generate streams only what is new
    tokens_as_ids: bool = False  # the default of a request's `return_tokens_as_token_ids`
    return_sampling_mask: bool = False  # the default of that field on /inference/v1/generate
    always_usage: bool = False  # every stream reports its usage
    max_stored_responses: int = 10_000  # that /v1/responses keeps for clients to continue
    max_stored_size: int = 256 * 2**20  # bytes of those, together
    log_requests: bool = True
    otlp_traces_endpoint: str | None = None  # the collector that gets a span for each request
    drain_seconds: float = 30.0  # how long running requests may go on after SIGTERM
    root_path: str = ""  # every route is also under this prefix, such as "/llm"
    # TLS, with the meanings of Python's `ssl` module.
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_keyfile_password: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    # CORS. Without methods or headers, an allowed origin may use any.
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ()
    allowed_headers: tuple[str, ...] = ()
    allow_credentials: bool = False

    def __post_init__(self) -> None:
        for key in (*self.api_keys, self.admin_api_key):
            # An unset shell variable gives an empty key, which must not open the server.
            if key is not None and not (key and key == key.strip() and key.isprintable()):
                raise ManyloraError("a key is empty, or has a control character or outer spaces.")
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", self.root_path, re.ASCII):
            raise ManyloraError(f"--root-path is {self.root_path!r}; write it like /llm/v2.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+", origin):
                raise ManyloraError(
                    f"--allowed-origins has {origin!r}; write it like https://app.example.com."
                )
        self._check_tls()

    def _check_tls(self) -> None:
        """Refuse TLS flags that cannot work without another one.

        Without a certificate the server would speak plain HTTP, although TLS was meant. Without
        authorities it would have nothing to check clients' certificates against.
        """
        has_key = self.ssl_keyfile or self.ssl_keyfile_password
        has_others = has_key or self.ssl_ca_certs or self.ssl_ciphers or self.ssl_cert_reqs
        if has_others and self.ssl_certfile is None:
            raise ManyloraError("every other --ssl- flag needs --ssl-certfile.")
        if self.ssl_cert_reqs and self.ssl_ca_certs is None:
            raise ManyloraError("--ssl-cert-reqs needs --ssl-ca-certs.")
