def places(value):
    """Each container inside a JSON value, with each of its keys."""
    for key, held in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(held, dict | list):
            yield from places(held)
