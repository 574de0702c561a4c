"""Set up the hub's client, so that it never waits for ever or in silence."""

import logging
import re
from functools import cache
from typing import Any

from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils import _http

from lmkiln.console import duration, say

TIMEOUT = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)  # seconds without a byte
WRITE_FACTOR = 4  # the hub checks a commit before it answers


@cache
def set_up_client() -> None:
    """Limit every request's waits. Most of the client's calls take no timeout, and have none."""
    factory = _http._GLOBAL_CLIENT_FACTORY  # which may be the user's, with their proxy
    set_client_factory(lambda: _with_timeouts(factory()))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    for name in ("huggingface_hub.utils._http", "huggingface_hub.file_download"):
        (logger := logging.getLogger(name)).setLevel(logging.WARNING)
        logger.addFilter(_announce_wait)


def _with_timeouts(client: Any) -> Any:
    """Wrap `send`, since the calls that pass `timeout=None` would override a default."""
    send = client.send

    def limited(request: Any, **options: Any) -> Any:
        limit = TIMEOUT if request.method in ("GET", "HEAD") else WRITE_FACTOR * TIMEOUT
        given = request.extensions.get("timeout", {})
        limits = {step: given.get(step) or limit for step in ("connect", "read", "write", "pool")}
        request.extensions["timeout"] = limits
        try:
            return send(request, **options)
        except Exception as error:
            if type(error).__name__ == "ReadTimeout":  # the client may go on with a cached copy
                say(f"The hub has not answered for {duration(limits['read'])}.")
            raise

    client.send = limited
    return client


def _announce_wait(record: logging.LogRecord) -> bool:
    """Show the client's own retries. The rest of its log repeats the error that it raises."""
    if wait := re.search(r"(?:Retrying in|Waiting) ([\d.]+)s", record.getMessage()):
        say(f"The hub is busy or out of reach. Trying again in {duration(float(wait[1]))}.")
    elif "Trying to resume" in record.getMessage():
        say("A download from the hub has stopped. Resuming it.")
    return False
