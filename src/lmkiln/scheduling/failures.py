"""Turn a failed call to the Prefect server into a message with its reason and no secret."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.exceptions import PrefectException
from prefect.settings import get_current_settings

from lmkiln.console import printable
from lmkiln.errors import LmkilnError
from lmkiln.scheduling.server import API_VARIABLE
from lmkiln.storage.remote import without_secrets

REFUSALS = (401, 402, 403)
REASON_LENGTH = 500  # a proxy may answer with a whole page


def response_of(error: BaseException | None) -> httpx.Response | None:
    """Return the server's answer behind an error. Prefect wraps some in errors with no text."""
    while error and not isinstance(error, httpx.HTTPStatusError):
        error = error.__cause__
    return error.response if isinstance(error, httpx.HTTPStatusError) else None


def is_refusal(error: BaseException) -> bool:
    """Return whether the server denies this user the request, so that waiting will not help."""
    response = response_of(error)
    return response is not None and response.status_code in REFUSALS


def is_outage(error: BaseException) -> bool:
    """Return whether the server is out of reach or out of order, so that waiting may help."""
    if (response := response_of(error)) is None:
        return isinstance(error, httpx.TransportError)
    return response.is_server_error or response.status_code in (408, 429)


def reason(error: BaseException) -> str:
    """Return the server's status and its own words, or else what kept it from answering."""
    if (response := response_of(error)) is None:
        text = str(error) or type(error).__name__
    else:
        words = response.text
        with suppress(ValueError, LookupError, TypeError):
            words = response.json()["detail"]
        text = f"{response.status_code} {response.reason_phrase}: {words}"
    api = get_current_settings().api
    secrets = [secret.get_secret_value() for secret in (api.key, api.auth_string) if secret]
    if response is not None:  # a server may quote the header that it rejects
        secrets.append(response.request.headers.get("Authorization", "").partition(" ")[2])
    for secret in filter(None, secrets):
        text = text.replace(secret, "[secret]")
    line = " ".join(map(without_secrets, text.split()))
    return printable(line[:REASON_LENGTH]).rstrip(".: ")


@contextmanager
def explained() -> Iterator[None]:
    """Raise a failed call to the server as an LmkilnError."""
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, PrefectException, RuntimeError) as error:
        response = response_of(error)
        if response is not None and response.status_code == 401:
            remedy = "Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING, or log in again."
        elif is_refusal(error):
            remedy = "The account's role and plan must allow process work pools and deployments."
        else:
            remedy = f"Check {API_VARIABLE}: `prefect config view` shows where it is set."
        address = without_secrets(get_current_settings().api.url or "")
        verb = "refuses" if is_refusal(error) else "fails"
        raise LmkilnError(
            f"The Prefect server at {address} {verb}: {reason(error)}. {remedy} "
            f"With {API_VARIABLE} set to nothing, `lmkiln schedule` starts a server of its own."
        ) from None
