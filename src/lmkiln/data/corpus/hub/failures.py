"""The hub's failures: which to wait out, for how long, and what to say of the rest."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants, get_token
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from lmkiln.console import duration, say
from lmkiln.data.task_items import REVISIONS
from lmkiln.errors import LmkilnError, Transient

T = TypeVar("T")

TRIES = 4
PATIENT_TRIES = 9  # for a busy hub or a broken connection: a minute, unless the hub asks for more
LONGEST_WAIT = 600  # seconds; the hub counts requests in windows of 300
BUSY = (408, 429, 500, 502, 503, 504)


def retried(fetch: Callable[[bool], T], *, connected: bool = True) -> T:
    """Call `fetch` until it succeeds, telling it whether this is its last try. Waits are announced.

    Unless the hub is known to be `connected`, a missing network is not waited for.
    """
    tried = 0
    while True:
        tried += 1
        try:
            return fetch(tried >= TRIES)
        except LmkilnError:
            raise
        except Exception as error:
            response = _response(error)
            if tried >= _tries(error, response, connected):
                raise
            wait = _asked_wait(response) if response is not None else None
            wait = min(LONGEST_WAIT, 0.25 * 2 ** (tried - 1) if wait is None else wait)
            cause = f"answered {response.status_code}" if response is not None else "failed"
            after = f"in {duration(wait)}" if wait >= 1 else "now"
            say(f"The hub {cause} ({_cause(error)}). Trying again {after}.")
            time.sleep(wait)


def asked(call: Callable[[], T]) -> T:
    """Make a first call to the hub, and wait for it if it is busy."""
    return retried(lambda last: call(), connected=False)


def _tries(error: Exception, response: Any, connected: bool) -> int:
    if response is None:
        is_network = type(error).__module__.startswith(("httpx", "httpcore"))
        return (PATIENT_TRIES if is_network else TRIES) if connected else 1
    if response.status_code == 403 and "/api/" not in response.url.path:
        return 1 if "X-Error-Code" in response.headers else TRIES  # a signed link has expired
    return PATIENT_TRIES if response.status_code in BUSY else 1


def _response(error: BaseException | None) -> Any:
    """Return the HTTP response behind an error. The client wraps some in errors of its cache."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _asked_wait(response: Any) -> float | None:
    reset = re.search(r"r=0;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    seconds = reset[1] if reset else response.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdigit() else None


def _cause(error: Exception) -> str:
    if (response := _response(error)) is not None:
        return str(response.headers.get("X-Error-Message") or response.reason_phrase)
    line = str(error).strip().partition("\n")[0].partition("?")[0]  # a signed address is a secret
    return f"{type(error).__name__}: {line}"


def _announce_wait(record: logging.LogRecord) -> bool:
    """Of the client's own log, show only that it waits. The rest repeats what is then raised."""
    if wait := re.search(r"(?:Retrying in|Waiting) ([\d.]+)s", record.getMessage()):
        say(f"The hub is busy or out of reach. Trying again in {duration(float(wait[1]))}.")
    return False


@contextmanager
def hub_errors(repository: str, remedy: str, section: str = "data") -> Iterator[None]:
    """Turn the client's errors, and its HTTP library's, into ones that say what to do."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    (retries := logging.getLogger("huggingface_hub.utils._http")).setLevel(logging.WARNING)
    retries.addFilter(_announce_wait)
    try:
        yield
    except LmkilnError:
        raise
    except Exception as error:
        response = _response(error)
        if refusal := _refusal(error, response, repository, remedy, section):
            raise LmkilnError(refusal) from None
        status = f"{response.status_code} " if response is not None else ""
        advice = "Check the network and run again." if response is None else "Run again later."
        if status == "429 " and not get_token():
            advice += " With HF_TOKEN set, the hub allows more requests."
        raise Transient(
            f"Cannot get {repository} from {constants.ENDPOINT} ({status}{_cause(error)}). "
            f"{advice} {remedy}"
        ) from None


def _refusal(
    error: Exception, response: Any, repository: str, remedy: str, section: str
) -> str | None:
    """Explain an answer that would only come again."""
    status = getattr(response, "status_code", None)
    token = "HF_TOKEN" if os.environ.get("HF_TOKEN") else "the token of `hf auth login`"
    if isinstance(error, GatedRepoError):
        return f"{repository} is gated. Accept its terms on the hub, and set HF_TOKEN."
    if isinstance(error, RevisionNotFoundError):
        advice = remedy if repository in REVISIONS else f"Check {section}.revision."
        return f"{repository} has no such revision. {advice}"
    if status == 401 and get_token():  # to a valid token, the hub answers 404 for what it lacks
        return (
            f"The hub does not accept {token} for {repository} (401: {_cause(error)}). It may be "
            "mistyped, expired or revoked. Replace it; public data needs none."
        )
    if isinstance(error, RepositoryNotFoundError) or status == 401:
        return f"The hub has no {repository}. Check the name; if it is private, set HF_TOKEN."
    if status == 402 or (
        response is not None and "Egress" in response.headers.get("X-Error-Code", "")
    ):
        return (
            f"The hub will not send {repository} ({status}: {_cause(error)}). The account has used "
            "up a quota, or needs a paid plan. See its billing page."
        )
    if status == 403 and not response.history:
        return (
            f"The hub forbids reading {repository} (403: {_cause(error)}). Set HF_TOKEN to a token "
            "that may read it."
        )
    return None
