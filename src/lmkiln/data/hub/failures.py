"""Retry the hub's temporary failures, and explain the permanent ones."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants, get_token
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from tenacity import RetryCallState, Retrying, wait_exponential

from lmkiln.console import duration, say
from lmkiln.data.hub.client import set_up_client
from lmkiln.data.task_items import REVISIONS
from lmkiln.errors import LmkilnError, Transient

T = TypeVar("T")

TRIES = 4
PATIENT_TRIES = 9  # for a busy hub or a broken connection: a minute, unless the hub asks for more
LONGEST_WAIT = 600  # seconds; the hub counts requests in windows of 300
BUSY = (408, 429, 500, 502, 503, 504)
# The hub was reached, and then stalled or hung up. Named, as the client's HTTP library varies.
DROPPED = ("ReadTimeout", "WriteTimeout", "ReadError", "WriteError", "RemoteProtocolError")
DROPPED_SECONDS = 120  # in all; an attempt may hold several retries of the client's own


def with_retries(call: Callable[[], T], *, connected: bool = False) -> T:
    """Call the hub until it succeeds, and announce each wait.

    A failure to connect is retried only if an earlier call has `connected`.
    """
    set_up_client()

    def gives_up(state: RetryCallState) -> bool:
        if not connected and _dropped(_error(state)):
            waited = state.seconds_since_start or 0
            return state.attempt_number >= TRIES or waited >= DROPPED_SECONDS
        return state.attempt_number >= _tries(_error(state), connected)

    return Retrying(stop=gives_up, wait=_wait, before_sleep=_announce_retry, reraise=True)(call)


def _error(state: RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error
    return error


def _wait(state: RetryCallState) -> float:
    """Return the seconds that the hub asks for, or else back off exponentially."""
    headers = getattr(_response(_error(state)), "headers", {})
    reset = re.search(r"r=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    seconds = reset[1] if reset else headers.get("Retry-After", "")
    return min(LONGEST_WAIT, float(seconds) if seconds.isdigit() else wait_exponential(0.25)(state))


def _announce_retry(state: RetryCallState) -> None:
    when = f"in {duration(state.upcoming_sleep)}" if state.upcoming_sleep >= 1 else "now"
    say(f"A request to the hub failed ({_cause(_error(state))}). Trying again {when}.")


def _tries(error: BaseException, connected: bool) -> int:
    if isinstance(error, LmkilnError) or withdrawal(error):
        return 1
    if (response := _response(error)) is None:
        is_network = type(error).__module__.startswith(("httpx", "httpcore"))
        return (PATIENT_TRIES if is_network else TRIES) if connected else 1
    if response.status_code == 403 and "/api/" not in response.url.path:
        return 1 if "X-Error-Code" in response.headers else TRIES  # a signed link has expired
    return PATIENT_TRIES if response.status_code in BUSY else 1


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it. The client wraps some in errors of its cache."""
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _dropped(error: BaseException) -> BaseException | None:
    return next((cause for cause in _causes(error) if type(cause).__name__ in DROPPED), None)


def withdrawal(error: BaseException) -> str | None:
    """Say how the hub has taken a repository down, if that is the error. No token would help."""
    if (response := _response(error)) is None:
        return None
    if response.status_code == 451:
        return f"withdrawn for legal reasons ({_cause(error)})"
    if "resource is disabled" in response.headers.get("X-Error-Message", ""):
        return f"disabled ({_cause(error)})"
    return None


def _cause(error: BaseException) -> str:
    if (response := _response(error)) is not None:
        message = response.headers.get("X-Error-Message") or response.reason_phrase
        return f"{response.status_code}: {message}"
    error = _dropped(error) or error
    line = str(error).strip().partition("\n")[0].partition("?")[0]  # a signed address is a secret
    return f"{type(error).__name__}: {line}"


@contextmanager
def hub_errors(
    repository: str, remedy: str, section: str = "data", *, local: str = ""
) -> Iterator[None]:
    """Turn the errors of the hub's client into messages that say what to do.

    `remedy` is how to do without the hub. `local` is how to name a copy, if `remedy` does not say.
    """
    try:
        yield
    except LmkilnError:
        raise
    except Exception as error:
        if how := withdrawal(error):
            raise LmkilnError(f"On the hub, {repository} is {how}. {local or remedy}") from None
        response = _response(error)
        if refusal := _refusal(error, response, repository, remedy, section):
            raise LmkilnError(refusal) from None
        advice = "Check the network and run again." if response is None else "Run again later."
        if getattr(response, "status_code", None) == 429 and not get_token():
            advice += " With HF_TOKEN set, the hub allows more requests."
        raise Transient(
            f"Cannot get {repository} from {constants.ENDPOINT} ({_cause(error)}). "
            f"{advice} {remedy}"
        ) from None


def _refusal(
    error: Exception, response: Any, repository: str, remedy: str, section: str
) -> str | None:
    """Explain an answer that a retry would not change."""
    status = getattr(response, "status_code", None)
    token = "HF_TOKEN" if os.environ.get("HF_TOKEN") else "the token of `hf auth login`"
    if isinstance(error, GatedRepoError):
        return f"{repository} is gated. Accept its terms on the hub, and set HF_TOKEN."
    if isinstance(error, RevisionNotFoundError):
        advice = remedy if repository in REVISIONS else f"Check {section}.revision."
        return f"{repository} has no such revision. {advice}"
    if status == 401 and get_token():  # to a valid token, the hub answers 404 for what it lacks
        return (
            f"The hub does not accept {token} for {repository} ({_cause(error)}). It may be "
            "mistyped, expired or revoked. Replace it; public data needs none."
        )
    if isinstance(error, RepositoryNotFoundError) or status == 401:
        return f"The hub has no {repository}. Check the name; if it is private, set HF_TOKEN."
    if status == 402 or (status and "Egress" in response.headers.get("X-Error-Code", "")):
        return (
            f"The hub will not send {repository} ({_cause(error)}). The account has used "
            "up a quota, or needs a paid plan. See its billing page."
        )
    if status == 403 and not response.history:
        return (
            f"The hub forbids reading {repository} ({_cause(error)}). Set HF_TOKEN to a token "
            "that may read it."
        )
    return None
