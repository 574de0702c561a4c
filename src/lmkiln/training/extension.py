# Forwarded until the importers are updated.
def __getattr__(name: str):  # type: ignore[no-untyped-def]
    moved = {
        "OPTIMIZER_FILE": ("lmkiln.training.results", "OPTIMIZER_FILE"),
        "checkpoint_from": ("lmkiln.training.results", "checkpoint_from"),
    }
    if name not in moved:
        raise AttributeError(name)
    return getattr(__import__(moved[name][0], fromlist=["_"]), moved[name][1])
