# Forwarded until the importers are updated.
def __getattr__(name: str):  # type: ignore[no-untyped-def]
    moved = {
        "TRITON_BLOCKS": ("lmkiln.tuning.search", "TRITON_BLOCKS"),
        "compiling": ("lmkiln.tuning.search", "compiling"),
        "first_guesses": ("lmkiln.tuning.search", "first_guesses"),
    }
    if name not in moved:
        raise AttributeError(name)
    return getattr(__import__(moved[name][0], fromlist=["_"]), moved[name][1])
