"""Qwen2.5's repositories in miniature: the real layout, vocabulary and template, random weights.

The GPTQ and AWQ folders are packed here, as their publisher's tools packed them, and not by
gptqmodel: the lessons must read what others have written.
"""

import json
import shutil

import numpy as np

from aidemo.files.gguf import read_header
from aidemo.hub.llama_source import llama_source
from aidemo.quantize.to_gguf import make_gguf

ORDINARY_TOKENS, PADDED_ROWS, GROUP = 151_643, 151_936, 128
CONTROL = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start "
    "quad_end vision_start vision_end vision_pad image_pad video_pad"
)
PLAIN = "fim_prefix fim_middle fim_suffix fim_pad repo_name file_sep"
END_OF_TEXT, END_OF_TURN = 151_643, 151_645
SETTINGS = {
    "gptq": {
        "quant_method": "gptq",
        "sym": True,
        "desc_act": False,
        "damp_percent": 0.01,
        "true_sequential": True,
        "use_exllama": True,
        "exllama_config": {"version": 1},
        "use_cuda_fp16": False,
        "modules_in_block_to_quantize": None,
    },
    "awq": {
        "quant_method": "awq",
        "version": "gemm",
        "zero_point": True,
        "modules_to_not_convert": None,
    },
}
VISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
GGUF_TYPES = "fp16 q2_k q3_k_m q4_0 q4_k_m q5_0 q5_k_m q6_k q8_0"


def write_tokenizer(folder):
    from transformers import AddedToken, Qwen2Tokenizer

    models = llama_source() / "models"
    header = read_header(models / "ggml-vocab-qwen2.gguf").metadata
    tokens = header["tokenizer.ggml.tokens"][:ORDINARY_TOKENS]
    merges = [tuple(merge.split(" ")) for merge in header["tokenizer.ggml.merges"]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges)
    tokenizer.add_tokens([AddedToken(f"<|{name}|>", special=True) for name in CONTROL.split()])
    plain = ["<tool_call>", "</tool_call>", *(f"<|{name}|>" for name in PLAIN.split())]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") == END_OF_TURN
    tokenizer.eos_token, tokenizer.unk_token = "<|im_end|>", None
    tokenizer.chat_template = (models / "templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    tokenizer.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt


def write_vision(folder):
    """Qwen2-VL, which gives a picture positions in two dimensions."""
    import torch
    import transformers

    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = VISION_TEMPLATE
    cutters = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(*cutters, chat_template=VISION_TEMPLATE).save_pretrained(folder)
    text = {"vocab_size": PADDED_ROWS, "hidden_size": 64, "intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    }
    text |= {"initializer_range": 0.3, "eos_token_id": END_OF_TURN}
    vision = {
        "depth": 3,
        "embed_dim": 64,
        "hidden_size": 64,
        "num_heads": 2,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_source(folder):
    import torch
    from transformers import GenerationConfig, Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(0)
    config = Qwen2Config(
        vocab_size=PADDED_ROWS,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
        initializer_range=0.1,  # smaller weights would only echo the last token
        bos_token_id=END_OF_TEXT,
        eos_token_id=END_OF_TURN,
    )
    Qwen2ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}
    ends = {"pad_token_id": END_OF_TEXT, "eos_token_id": [END_OF_TURN, END_OF_TEXT]}
    GenerationConfig(do_sample=True, **sampling, **ends).save_pretrained(folder)
    write_tokenizer(folder)


def packed(integers, order=range(8)):
    """Eight 4-bit integers to a 32-bit word, along the last axis."""
    eights = integers.astype(np.uint32).reshape(*integers.shape[:-1], -1, 8)[..., list(order)]
    return (eights << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def packed_layer(weight, method):
    groups = weight.T.reshape(-1, GROUP, len(weight))
    scales = np.abs(groups).max(1) / 7
    integers = (np.round(groups / scales[:, None]) + 8).reshape(-1, len(weight))
    zeros, parts = np.full(scales.shape, 8), {"scales": scales.astype(np.float16)}
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return parts | {"qweight": packed(integers, order), "qzeros": packed(zeros, order)}
    channels = np.arange(len(integers), dtype=np.int32) // GROUP
    return parts | {"qweight": packed(integers.T).T, "qzeros": packed(zeros - 1), "g_idx": channels}


def write_packed(source, folder, method):
    from safetensors.numpy import save_file
    from safetensors.torch import load_file

    shutil.copytree(source, folder)
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith("_proj.weight"):
            module = name.removesuffix("weight")
            tensors |= {module + part: v for part, v in packed_layer(values, method).items()}
            if method == "gptq":  # AutoGPTQ gave every layer a bias
                tensors.setdefault(module + "bias", np.zeros(len(values), np.float16))
        else:
            tensors[name] = values.astype(np.float16)
    if method == "awq":  # the tied output layer, stored a second time
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    del config["dtype"]
    settings = SETTINGS[method] | {"bits": 4, "group_size": GROUP}
    config |= {"torch_dtype": "float16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def repositories(scratch):
    """Each repository's name, with the name and the bytes of each of its files."""
    source = scratch / "source"
    write_source(source)
    write_packed(source, scratch / "gptq", "gptq")
    write_packed(source, scratch / "awq", "awq")
    repos = {}
    for ending, folder in {"": source, "-GPTQ-Int4": "gptq", "-AWQ": "awq"}.items():
        files = {file.name: file.read_bytes() for file in (scratch / folder).iterdir()}
        repos |= {f"Qwen/Qwen2.5-{size}-Instruct{ending}": files for size in ("1.5B", "0.5B")}
    for size, wanted in {"1.5B": "q4_k_m", "0.5B": "q8_0"}.items():
        name = f"qwen2.5-{size.lower()}-instruct-{{}}.gguf".format
        files = {name(quant): b"not the file to choose" for quant in GGUF_TYPES.split()}
        files[name(wanted)] = make_gguf(source, scratch / name(wanted), wanted).read_bytes()
        repos[f"Qwen/Qwen2.5-{size}-Instruct-GGUF"] = files
    return repos
