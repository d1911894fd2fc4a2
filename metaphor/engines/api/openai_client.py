"""Send HTTP requests to an OpenAI-compatible server through the official SDK, and redact its errors."""

from collections import deque
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from metaphor.config.urls import is_openai_url, normalize_url
from metaphor.engines.api import engine
from metaphor.engines.api.failures import CallFailedError, HttpError, read_json_body
from metaphor.engines.api.redactor import Redactor, encode_basic_credentials
from metaphor.errors import ErrorCode

_CONNECT_TIMEOUT_SECONDS = 10
# Each multiple of this many output tokens extends the timeout by `TIMEOUT_SECONDS`.
_TOKENS_PER_TIMEOUT = 600


class OpenAIClient:
    def __init__(self, base_url: str, api_key: str) -> None:
        self._base_url = normalize_url(base_url)
        self._query = dict(parse_qsl(urlsplit(base_url).query, keep_blank_values=True))
        self._authorization: str | openai.Omit = openai.omit
        if api_key:
            self._authorization = f"Bearer {api_key}"
        elif basic_credentials := encode_basic_credentials(base_url):
            self._authorization = f"Basic {basic_credentials}"
        self._redactor = Redactor(base_url, api_key, logger_name="httpx2")
        self._ssl_context = httpx2.create_ssl_context()
        # A connection pool's overhead is quadratic in its size, so each concurrent call has a separate SDK client.
        self._idle_clients: deque[tuple[openai.OpenAI, dict[str, Any]]] = deque()

    def post_json(self, path: str, body: dict[str, Any]) -> Any:
        """Send one POST request.

        Args:
            path: A path relative to the base URL. The prefix `../` removes the URL's `/v1`.
            body: The JSON payload.

        Returns:
            The parsed response body, or None if it is not JSON.

        Raises:
            HttpError: The response reports an error, even with status 200.
            CallFailedError: The connection failed or timed out.
        """
        try:
            client, headers = self._idle_clients.pop()
        except IndexError:
            client, headers = self._create_client()
        max_tokens = body.get("max_tokens") or body.get("max_completion_tokens") or 0
        timeout_seconds = engine.TIMEOUT_SECONDS * (1 + max_tokens / _TOKENS_PER_TIMEOUT)
        timeout = httpx2.Timeout(timeout_seconds, connect=_CONNECT_TIMEOUT_SECONDS)
        url = self._base_url.removesuffix("/v1") + path[2:] if path.startswith("../") else f"{self._base_url}/{path}"
        try:
            response = client.post(
                url, cast_to=httpx2.Response, body=body, options={"headers": headers, "timeout": timeout}
            )
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            raise CallFailedError(
                self._redactor.redact_text(f"{self._base_url} did not respond ({type(cause).__name__}: {cause})"),
                ErrorCode.TIMEOUT if isinstance(error, openai.APITimeoutError) else ErrorCode.API_ERROR,
                is_retryable=True,
                is_overloaded=True,
                is_config_error=isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout),
            ) from None
        finally:
            self._idle_clients.append((client, headers))
        try:
            return read_json_body(response.status_code, response.content, response.headers)
        except HttpError as error:
            raise replace(error, message=self._redactor.redact_text(error.message)) from None

    def close(self) -> None:
        while self._idle_clients:
            self._idle_clients.pop()[0].close()

    def _create_client(self) -> tuple[openai.OpenAI, dict[str, Any]]:
        """Return an SDK client and its header overrides. SDK retries are disabled, since they bypass the limiters."""
        client = openai.OpenAI(
            api_key="unused",
            base_url=self._base_url,
            default_query=self._query,
            max_retries=0,
            http_client=httpx2.Client(verify=self._ssl_context),
        )
        # The SDK adds headers from `OPENAI_*` environment variables, which must not reach another server.
        default_names = set() if is_openai_url(self._base_url) else set(client.default_headers)
        omitted_names = default_names - {"Accept", "User-Agent", "Content-Type", "Authorization"}
        return client, dict.fromkeys(omitted_names, openai.omit) | {"Authorization": self._authorization}
