"""The two engines as the probe handles them.

They are used as their own libraries use them, with greedy decoding and the model's own stop
tokens. `ChatSession` would hide the very faults that we look for, since it guards against them.
"""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from aidemo.files import gguf
from aidemo.files.folder import read_folder
from aidemo.machine.extras import require
from aidemo.runtime.loaders import load_llama, placement
from aidemo.runtime.logits import LlamaLogits, TransformersLogits
from aidemo.runtime.patches import quiet_gptqmodel


class TransformersPatient:
    def __init__(self, path: Path, dtype: str | None, trust: bool, cpu: bool) -> None:
        require("transformers")
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        folder = read_folder(path)
        config, packed = folder.config, folder.is_gptq_or_awq
        options = placement(folder) | ({"device_map": "cpu"} if cpu else {})
        # Plain from_pretrained obeys a config that says float16, the type that can overflow.
        half = not packed and "float16" in (config.get("dtype"), config.get("torch_dtype"))
        options["dtype"] = dtype or ("float16" if half else options["dtype"])
        self.tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
        own_code = trust and "auto_map" in config
        # In this mode torch.empty gives NaN, or the largest integer, instead of leftovers.
        # A buffer that nothing fills then shows on every run, and not only on an unlucky one.
        torch.use_deterministic_algorithms(own_code, warn_only=True)
        with quiet_gptqmodel() if packed else nullcontext():
            self.model, info = AutoModelForCausalLM.from_pretrained(
                path, trust_remote_code=trust, output_loading_info=True, **options
            )
        torch.use_deterministic_algorithms(False)
        self.logits = TransformersLogits(self.model)
        self.decode = self.tokenizer.decode
        self.special_tokens = self.tokenizer.special_tokens_map
        self.safer = [] if options["dtype"] == "float32" else ["float32"]  # settings to retry with
        self.safer += ["the CPU"] if self.logits.on_gpu else []
        self.setting = f"transformers, {options['dtype']}, {self.model.device.type}"
        self.missing_weights = sorted(info["missing_keys"])
        self.unset_buffers = []
        for name, buffer in self.model.named_buffers() if own_code else []:
            whole = buffer.dtype in (torch.int32, torch.int64)
            unset = buffer == torch.iinfo(buffer.dtype).max if whole else buffer.isnan()
            if buffer.numel() and not buffer.is_meta and unset.all():
                self.unset_buffers.append(name)

    def encode(self, text: str, first: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=first)

    def bad_weights(self) -> list[str]:
        stored = [(n, p) for n, p in self.model.named_parameters() if not p.is_meta]
        return [name for name, weights in stored if not weights.float().isfinite().all()]

    def first_bad_layer(self, ids: list[int]) -> str:
        """The first module whose output holds NaN or infinity. The model stays hooked."""
        failed: list[str] = []

        def watch(name: str, module: Any, inputs: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            if hasattr(first, "isfinite") and not first.isfinite().all():
                failed.append(name)

        # A module finishes before the one that contains it, so the first name is the innermost.
        for name, module in self.model.named_modules():
            module.register_forward_hook(partial(watch, name))
        self.logits.reset()
        self.logits.read(ids, keep=len(ids))
        return failed[0] if failed else ""

    def generate(self, prompt: str, bos: str, max_tokens: int) -> list[int]:
        """The reply's tokens, without the one that ended it."""
        import torch

        ids = torch.tensor([self.encode(prompt, first=False)], device=self.model.device)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": max_tokens}
        with torch.inference_mode():
            new = self.model.generate(ids, do_sample=False, **options)[0, ids.shape[1] :].tolist()
        return new[:-1] if len(new) < max_tokens else new


class GgufPatient:
    # llama.cpp refuses a file that lacks a tensor, and computes its own buffers.
    missing_weights: list[str] = []
    unset_buffers: list[str] = []
    special_tokens: dict[str, str] = {}  # the header names the two that a template uses

    def __init__(self, path: Path, cpu: bool) -> None:
        self.shards = gguf.shards(path)
        options = {"n_ctx": 2048, "n_gpu_layers": 0} if cpu else {"n_ctx": 2048}
        self.llm = load_llama(self.shards[0], options)
        self.logits = LlamaLogits(self.llm)
        self.safer = ["the CPU"] if self.logits.on_gpu else []
        self.setting = f"llama.cpp, {'gpu' if self.logits.on_gpu else 'cpu'}"

    def encode(self, text: str, first: bool = True) -> list[int]:
        return self.llm.tokenize(text.encode(), add_bos=first, special=True)

    def decode(self, ids: list[int]) -> str:
        return self.llm.detokenize(ids, special=True).decode(errors="replace")

    def bad_weights(self) -> list[str]:
        headers = [gguf.read_header(shard) for shard in self.shards]
        return [t.name for h in headers for t in h.tensors if not _is_finite(h.path, t)]

    def first_bad_layer(self, ids: list[int]) -> str:
        return ""  # llama.cpp does not show its layers' outputs

    def generate(self, prompt: str, bos: str, max_tokens: int) -> list[int]:
        self.logits.reset()
        ids = self.encode(prompt, first=not (bos and prompt.startswith(bos)))
        vocabulary = self.logits.api.llama_model_get_vocab(self.llm.model)
        new: list[int] = []
        for token in self.llm.generate(ids, temp=0):
            if self.logits.api.llama_vocab_is_eog(vocabulary, token) or len(new) == max_tokens:
                break
            new.append(token)
        return new


def _is_finite(path: Path, tensor: gguf.Tensor) -> bool:
    """Of a quantized block, only the float16 scale can be NaN. Rarer types are not searched."""
    data = np.memmap(path, np.uint8, "r", tensor.offset, tensor.bytes)
    if dtype := {"F32": "float32", "F16": "float16"}.get(tensor.type):
        return bool(np.isfinite(data.view(dtype)).all())
    if tensor.type == "BF16":  # numpy lacks this type; all eight exponent bits set means trouble
        return not (data.view(np.uint16) & 0x7F80 == 0x7F80).any()
    if tensor.type not in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"):
        return True
    block_bytes = next(size for name, _, size in gguf.TENSOR_TYPES.values() if name == tensor.type)
    blocks = data.view(np.float16).reshape(-1, block_bytes // 2)
    return bool(np.isfinite(blocks[:, -1 if tensor.type == "Q6_K" else 0]).all())


Patient = TransformersPatient | GgufPatient
