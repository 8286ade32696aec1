import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder


def plain(builder):
    """What a builder of Grafana's Foundation SDK makes, as dicts and lists."""
    return json.loads(JSONEncoder(sort_keys=True).encode(builder.build()))
