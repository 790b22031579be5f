"""Random-weight GGUF models of a few kilobytes, in float32.

They run hundreds of turns in a second, round so little that a wrong cache cannot hide,
and come in the kinds of cache that SmolLM2 does not have.
"""

import gguf
import numpy as np

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WIDTH = 64


def _shapes(kind, layer):
    if kind == "lfm2":
        shapes = _shapes("llama", layer)
        if layer:
            return shapes | {f"attn_{each}_norm.weight": (WIDTH // 2,) for each in "qk"}
        return {
            name: shape for name, shape in shapes.items() if "ffn" in name or "norm" in name
        } | {
            "shortconv.conv.weight": (WIDTH, 3),
            "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
            "shortconv.out_proj.weight": (WIDTH, WIDTH),
        }
    if kind == "mamba":
        return {
            "attn_norm.weight": (WIDTH,),
            "ssm_in.weight": (4 * WIDTH, WIDTH),
            "ssm_conv1d.weight": (2 * WIDTH, 4),
            "ssm_conv1d.bias": (2 * WIDTH,),
            "ssm_x.weight": (4 + 2 * 16, 2 * WIDTH),
            "ssm_dt.weight": (2 * WIDTH, 4),
            "ssm_dt.bias": (2 * WIDTH,),
            "ssm_a": (2 * WIDTH, 16),
            "ssm_d": (2 * WIDTH,),
            "ssm_out.weight": (WIDTH, 2 * WIDTH),
        }
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    norms = ["attn_norm", "ffn_norm"]
    if kind == "gemma2":
        norms += ["post_attention_norm", "post_ffw_norm"]
    return {
        **{f"{name}.weight": (WIDTH, WIDTH) for name in matrices},
        **{f"{name}.weight": (WIDTH,) for name in norms},
    }


def write_tiny(path, kind="llama", seed=0, template=TEMPLATE, scale=1.0):
    """`kind` is llama (plain attention), gemma2 (sliding window), mamba or lfm2 (hybrid)."""
    random = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, kind)
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(2)
    writer.add_feed_forward_length(0 if kind == "mamba" else WIDTH)
    writer.add_head_count(0 if kind == "mamba" else 2)
    writer.add_layer_norm_rms_eps(1e-5)
    if kind == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
    if kind == "lfm2":
        writer.add_head_count_kv([0, 2])
        writer.add_shortconv_l_cache(3)
    if kind == "gemma2":
        writer.add_sliding_window(16)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256, 1])
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)

    shapes = {"token_embd.weight": (len(tokens), WIDTH), "output_norm.weight": (WIDTH,)}
    shapes |= {
        f"blk.{i}.{name}": shape for i in range(2) for name, shape in _shapes(kind, i).items()
    }
    if kind == "lfm2":
        shapes["token_embd_norm.weight"] = shapes.pop("output_norm.weight")
    for name, shape in shapes.items():
        values = np.ones(shape) if "norm" in name else random.normal(0, 0.15, shape) * scale
        if "token_embd" in name:
            values[:35] *= 0.01  # so that it writes plain ASCII and does not stop by itself
            values[130:] *= 0.01
        writer.add_tensor(name, (-abs(values) if "ssm_a" in name else values).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load_tiny(path, **options):
    from llama_cpp import Llama

    defaults = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    return Llama(str(path), **{**defaults, **options})
