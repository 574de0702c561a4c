"""Put a folder on the Hugging Face hub, as a model."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from lmkiln.data.hub.failures import with_retries, withdrawal
from lmkiln.errors import LmkilnError


def require_publishable(repository: str) -> None:
    try:
        validate_repo_id(repository)
        repository.index("/")
    except (HFValidationError, ValueError):
        raise LmkilnError(f"{repository!r} should be ORG/NAME: letters, digits and -_.") from None
    if not get_token():
        raise LmkilnError("Publishing needs a write token. Set HF_TOKEN, or run `hf auth login`.")


def upload(folder: Path, repository: str, *, public: bool) -> str:
    """Upload the files in one commit, and return the model's address.

    An existing repository keeps its other files, and is never made more or less visible.
    """
    api = HfApi()

    def attempt() -> bool:
        api.create_repo(repository, private=not public, exist_ok=True)
        if (is_public := not api.model_info(repository).private) == public:
            files = [CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
            api.create_commit(repository, files, commit_message="Upload a model made with lmkiln")
        return is_public

    try:
        is_public = with_retries(attempt)
    except Exception as error:  # the client and its HTTP library share no base class
        if how := withdrawal(error):
            raise LmkilnError(f"On the hub, {repository} is {how}. Choose another name.") from None
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403):
            raise LmkilnError(
                f"The hub does not let this token write to {repository} ({status}). Check the "
                "name, and set HF_TOKEN to a token that may write there."
            ) from None
        cause = status or type(error).__name__
        raise LmkilnError(
            f"Cannot upload to {repository} at {constants.ENDPOINT} ({cause}). Run the command "
            "again: it skips the files that have arrived."
        ) from None
    if is_public != public:
        raise LmkilnError(
            f"{repository} exists, and is {'public' if is_public else 'private'}. "
            f"{'Add' if is_public else 'Leave out'} --public, or choose another name."
        )
    return f"{constants.ENDPOINT}/{repository}"
