import contextlib
import ctypes
import json
import random
import struct

import gguf
import llama_cpp
import pytest

from aidemo.cli.model_files import as_text, overview
from aidemo.files.gguf import TENSOR_TYPES, GgufError, read_header, read_model, shards
from aidemo.hub.llama_source import llama_source
from tests.files.tiny import write_gguf


def header(tensors, keys, *rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(rest)


KEY = struct.pack("<Q", 1) + b"k"


def test_agrees_with_the_gguf_package(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf")
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    fields = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert ours.metadata == fields
    assert [(t.name, t.shape, t.type, t.bytes, t.offset) for t in ours.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes, t.data_offset)
        for t in theirs.tensors
    ]


def test_every_tensor_type_has_ggmls_own_sizes():
    ggml = llama_cpp.llama_cpp._lib
    ggml.ggml_type_name.restype = ctypes.c_char_p
    for number, row in TENSOR_TYPES.items():
        if number <= 39:  # an older llama.cpp lacks the later ones
            name = ggml.ggml_type_name(number).decode().upper()
            assert row == (name, ggml.ggml_blck_size(number), ggml.ggml_type_size(number))


def test_a_real_model(small_gguf):
    model = read_header(small_gguf)
    assert model.weights == 134_515_008 and model.missing_bytes == 0
    assert [(row.type, row.bits_per_weight) for row in model.types()] == [
        ("Q8_0", 8.5),
        ("F32", 32),
    ]


def test_a_large_vocabulary():
    model = read_header(llama_source() / "models" / "ggml-vocab-qwen2.gguf")
    assert model.metadata["tokenizer.ggml.tokens"][151644] == "<|im_start|>"
    assert len(repr(model)) < len(str(model.path)) + 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs", "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (header(2**60, 0), "claims .* tensors"),
        (header(0, 1, struct.pack("<Q", 2**60)), "claims a header"),
        (header(0, 1, KEY, struct.pack("<IIQ", 9, 8, 2**40)), "arrays claim"),
        (header(0, 1, KEY, struct.pack("<IIQ", 9, 9, 1)), "has the type 9"),
        (header(1, 0, KEY, struct.pack("<I", 2**31)), "dimensions"),
        (header(1, 0, KEY, struct.pack("<IQQIQ", 2, 2**40, 2**40, 0, 0)), "claims the shape"),
        (header(1, 0, KEY, struct.pack("<IQIQ", 1, 32, 31, 0)), "unknown or retired"),
    ],
)
def test_absurd_headers_are_refused(tmp_path, data, message):
    (path := tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(GgufError, match=message):
        read_header(path)


def test_a_cut_anywhere_is_noticed(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf")
    data, start = path.read_bytes(), read_header(path).tensors[0].offset
    for length in random.Random(0).sample(range(start - 32), 50):
        path.write_bytes(data[:length])
        with pytest.raises(GgufError):
            read_header(path)
    path.write_bytes(data[:-100])
    assert "100 bytes of weights are missing" in as_text(overview(read_header(path)), "m")


def test_random_damage_gives_a_report_or_a_clear_error(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf")
    data, start = path.read_bytes(), read_header(path).tensors[0].offset
    rng = random.Random(0)
    for _ in range(400):
        damaged = bytearray(data[:start])
        # The settings come first and the tensors last. Between them is only the vocabulary.
        damaged[rng.randrange(-1200, 500)] = rng.choice([0, 1, 6, 8, 9, 128, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(GgufError):
            report = overview(read_header(path))
            assert json.dumps(report, allow_nan=False) and as_text(report, "m")


def test_any_shard_stands_for_the_model(tmp_path):
    parts = write_gguf(tmp_path / "m.gguf", tensors_per_shard=8)
    (whole,) = write_gguf(tmp_path / "whole.gguf")
    assert shards(parts[2]) == parts
    assert read_model(parts[1]).types() == read_header(whole).types()
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=parts[1].name):
        shards(parts[0])
