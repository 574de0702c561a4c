"""Which files are keys or credentials. A model would recite them, and the remote would get them."""

import re
from pathlib import Path

from lmkiln.data.corpus.layout import COMPRESSIONS
from lmkiln.errors import LmkilnError

KEY_FILE_BYTES = 2**15  # a larger file with a key in it is a corpus, or a manual

_NAME = re.compile(
    r"""
      id_(rsa|dsa|ecdsa|ed25519)([-_.].*)?
    | .*\.(env|pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|tfvars|tfstate|kubeconfig)
    | .*\.env\.(local|dev|development|test|staging|prod|production|bak)
    | (.*[-_.])?(credentials?|secrets?)\.(json|ya?ml|toml|ini|cfg|conf|xml|properties)
    | (.*[-_.])?(credentials|accesskeys)\.csv
    | (credentials|passwords?|api[-_]?keys?)\.(txt|csv)
    | (client[-_]secret|service[-_]?account).*\.json
    | credentials | kubeconfig | _?netrc | htpasswd | (token|kaggle)\.json
    """,
    re.VERBOSE,
)
# The header, and then the key itself or a field of its own: prose may name the header alone.
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[nr]){1,20}([\w+/]{40}|[\w-]{1,20}: )"
)


def is_private(path: Path) -> bool:
    if not path.is_file():
        return False
    name = Path(path.name.lower())
    if _NAME.fullmatch(name.stem if name.suffix in COMPRESSIONS else name.name):
        return True
    try:
        return path.stat().st_size <= KEY_FILE_BYTES and bool(_KEY.search(path.read_bytes()))
    except OSError as error:
        raise LmkilnError(f"Cannot read {path}: {error.strerror}.") from None
