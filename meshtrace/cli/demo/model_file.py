"""The demo's model. Its makers publish no GGUF file of it, so one is written from their weights."""

from __future__ import annotations

import json
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download

_ARCHITECTURE = gguf.MODEL_ARCH.LLAMA
_WEIGHT_TYPE = gguf.GGMLQuantizationType.Q8_0


def download(hub_name: str) -> Path:
    return Path(snapshot_download(hub_name, allow_patterns=["*.json", "model.safetensors"]))


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if one in special else "NORMAL"] for one in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(_ARCHITECTURE, config["num_hidden_layers"])
    with gguf.utility.SafetensorsLocal(folder / "model.safetensors") as tensors:
        for hub_name, tensor in tensors.items():
            name = names.get_name(hub_name, try_suffixes=[".weight"])
            values = gguf.dequantize(tensor.mmap_bytes(), gguf.GGMLQuantizationType[tensor.dtype])
            if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates adjacent pairs, not halves.
                values = values.reshape(count, 2, -1, tensor.shape[-1]).swapaxes(1, 2)
            values = values.reshape(tensor.shape)
            kind = _WEIGHT_TYPE if values.ndim > 1 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
