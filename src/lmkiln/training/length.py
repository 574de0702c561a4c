# Forwarded until the importers are updated.
def __getattr__(name: str):  # type: ignore[no-untyped-def]
    moved = {
        "EarlierRun": ("lmkiln.training.config", "EarlierRun"),
        "LENGTH_KEYS": ("lmkiln.training.config", "LENGTH_KEYS"),
        "epoch_tokens": ("lmkiln.training.config", "epoch_tokens"),
    }
    if name not in moved:
        raise AttributeError(name)
    return getattr(__import__(moved[name][0], fromlist=["_"]), moved[name][1])
