from tests.storage.remotes import storage as storage
