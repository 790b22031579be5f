import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from aidemo.quantize.summary import describe
from tests.checks.models import copy, edit, layout, pack, write_weights


def test_both_formats_count_the_same_weights(small_folder, small_gguf):
    assert describe(small_folder).weights == describe(small_gguf).weights == 134_515_008


def test_packed_weights_are_unpacked_and_only_listed_shards_count(tmp_path):
    layer = {
        "q.qweight": np.zeros((8, 32), np.int32),
        "q.qzeros": np.zeros((1, 4), np.int32),
        "q.scales": np.zeros((1, 32), np.float16),
        "q.g_idx": np.zeros(64, np.int32),
    }
    for name in ("part.safetensors", "consolidated.safetensors"):
        save_file(layer, tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"bits": 4}}))
    index = {"weight_map": dict.fromkeys(layer, "part.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found = describe(tmp_path)
    assert (found.bytes, found.weights) == ((tmp_path / "part.safetensors").stat().st_size, 64 * 32)


def test_damaged_weights_are_a_clear_error(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("<html>")
    with pytest.raises(ValueError, match="is damaged"):
        describe(tmp_path)


def test_a_tied_output_layer_stored_again_costs_bytes_and_adds_no_weights(small_folder, tmp_path):
    folder = copy(small_folder, tmp_path / "gptq")
    pack(folder, "gptq")
    edit(folder / "config.json", quantization_config={"bits": 4, "group_size": 64})
    once, table = describe(folder, "gptq"), 49152 * 576
    head = {"lm_head.weight": ("BF16", (49152, 576))}
    write_weights(folder / "model.safetensors", layout(folder) | head)
    twice = describe(folder, "gptq")
    assert once.weights == twice.weights == 134_515_008 and "repeats the embedding" in twice.note
    assert twice.bits_per_weight == pytest.approx(once.bits_per_weight + 16 * table / once.weights)
    edit(folder / "config.json", tie_word_embeddings=False)
    assert describe(folder).weights == once.weights + table


def test_a_ggufs_output_layer_is_tied_if_it_is_a_copy_or_the_originals_is(tmp_path):
    def write(name, **tables):
        writer = gguf.GGUFWriter(tmp_path / name, "llama")
        for key, values in tables.items():
            writer.add_tensor(f"{key}.weight", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    table = np.arange(64, dtype=np.float32).reshape(8, 8)
    tied, smaller = write("tied", token_embd=table), write("smaller", token_embd=table[:4])
    copied = write("copied", token_embd=table, output=table)
    rounded = write("rounded", token_embd=table, output=table.astype(np.float16))
    assert describe(copied).weights == 64
    assert describe(rounded, original=describe(tied)).bits_per_weight == 32 + 16
    assert describe(rounded, original=describe(copied)).weights == 64
    assert describe(rounded).weights == describe(rounded, original=describe(smaller)).weights == 128
