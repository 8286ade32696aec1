"""What one sequence keeps, from GGUF's metadata: its KV cache and its recurrent state."""

from __future__ import annotations

from meshtrace.json_fields import Json, count
from meshtrace.models import model_shape
from meshtrace.models.model_shape import Cache, Layer, UnreadableLayoutError

_KV_VALUE_BYTES = 2  # The engines' default cache type. A file does not say which one is in use.
# Where a file gives a window but no pattern: every nth layer sees the whole context.
_FULL_ATTENTION_EVERY = {
    "cohere2": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "gptoss": 2,
    "olmo2": 4,
}
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")  # Every fourth layer is attention, unless the file says.
_UNREADABLE_KEYS = ("wkv.", "kda.", "attention.indexer.", "attention.compress", "attention.cross_attention")


def read(architecture: str, shape: Json, layer_count: int) -> Cache:
    """`shape` is the metadata, with the architecture's name taken off its keys."""
    try:
        return _cache(architecture, shape, layer_count)
    except UnreadableLayoutError as error:
        return Cache(unreadable=str(error))


def _cache(architecture: str, shape: Json, layer_count: int) -> Cache:
    if strange := next((key for key in shape if key.startswith(_UNREADABLE_KEYS)), None):
        raise UnreadableLayoutError(f"the field {strange!r:.60}")
    attention_every = count(shape, "full_attention_interval") or (4 if architecture in _DELTA_NETS else 1)
    state_bytes = _state_bytes(shape)

    layers, recurrent = [], 0
    for index in range(layer_count):
        heads = _at_layer(shape, "attention.head_count", index)
        kv_heads = _at_layer(shape, "attention.head_count_kv", index)
        if heads and kv_heads != 0 and (index + 1) % attention_every == 0:
            window = _window(architecture, shape, index)
            size_bytes = _values_per_token(shape, heads, kv_heads, window) * _KV_VALUE_BYTES
            layers.append(Layer(size_bytes, window, kv_heads or heads))
            recurrent += architecture == "falcon-h1"  # It runs both side by side.
        elif not (architecture.startswith("nemotron_h") and _at_layer(shape, "feed_forward_length", index)):
            recurrent += 1  # Nemotron-H also has layers that are only a feed-forward network.
    if layer_count and ((state_bytes and not recurrent) or (attention_every > 1 and not state_bytes)):
        raise UnreadableLayoutError("recurrent layers that it does not describe in full")

    latent = bool(count(shape, "attention.key_length_mla"))
    kv = model_shape.group_layers(layers, latent=latent, shared=count(shape, "attention.shared_kv_layers"))
    return Cache(kv, recurrent * state_bytes or None)


def _window(architecture: str, shape: Json, index: int) -> int | None:
    if not (window := count(shape, "attention.sliding_window")):
        return None
    pattern = shape.get("attention.sliding_window_pattern", _FULL_ATTENTION_EVERY.get(architecture))
    if isinstance(pattern, list) and index < len(pattern):
        return window if pattern[index] else None
    if isinstance(pattern, int):
        return window if pattern > 0 and (index + 1) % pattern else None
    if architecture in model_shape.KNOWN_ARCHITECTURES and "attention.sliding_window_pattern" not in shape:
        return None
    raise UnreadableLayoutError("a sliding window, with no list of the layers that use it")


def _values_per_token(shape: Json, heads: int, kv_heads: int | None, window: int | None) -> int:
    key_width, value_width = (
        (count(shape, f"attention.{part}_length_swa") if window else None)
        or count(shape, f"attention.{part}_length")
        or (count(shape, "embedding_length") or 0) // heads
        for part in ("key", "value")
    )
    if count(shape, "attention.key_length_mla"):  # Latent attention keeps one vector for keys and values.
        return key_width
    return (kv_heads or heads) * (key_width + value_width)


def _state_bytes(shape: Json) -> int:
    """Of one recurrent layer. Converters describe Mamba and gated delta nets by the same four fields."""
    if kernel := count(shape, "shortconv.l_cache"):
        width = count(shape, "embedding_length") or 0
        return model_shape.state_bytes(channels=width, kernel=kernel, state_values=0)
    inner, state, groups, kernel = (
        count(shape, f"ssm.{key}") or 0 for key in ("inner_size", "state_size", "group_count", "conv_kernel")
    )
    return model_shape.state_bytes(
        channels=inner + 2 * groups * state, kernel=kernel, state_values=inner * state
    )


def _at_layer(shape: Json, key: str, index: int) -> int | None:
    value = shape.get(key)
    if isinstance(value, list):
        value = value[index] if index < len(value) else None
    if value is None and key in shape:  # Ollama leaves long lists out, unless it is asked for them.
        raise UnreadableLayoutError(f"no value of {key!r} for each layer")
    return count({key: value}, key)
