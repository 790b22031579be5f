"""The two engines as the probe handles them.

They are used as their own libraries use them, with greedy decoding and the model's own stop
tokens. `ChatSession` would hide the very faults that we look for, since it guards against them.
"""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from aidemo import loading
from aidemo.chat.template import render
from aidemo.doctor.base import chat_facts
from aidemo.files import gguf
from aidemo.files.checks.template import ChatFacts, needs_parts, template_fault
from aidemo.machine.engine import import_llama_cpp
from aidemo.machine.extras import require
from aidemo.quantize.packed import quiet_gptqmodel

Settings = list[tuple[str, dict[str, Any]]]  # a name, and the arguments of `open`
Answer = tuple[str, str | None, bool]  # the prompt, the reply if it can chat, whether that ended


def _usable_template(path: Path) -> ChatFacts | None:
    """A faulty template is tried all the same, but not one that is meant for other input."""
    facts = chat_facts(path)
    if not facts or not facts.template or needs_parts(facts):
        return None
    fault = template_fault(facts)
    return None if fault and fault.severity == "info" else facts


class TransformersPatient:
    def __init__(self, path: Path, trust_remote_code: bool) -> None:
        self.path, self.trust = path, trust_remote_code

    def open(self, dtype: str | None, cpu: bool = False) -> None:
        require("transformers")
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model: Any = None
        gc.collect()  # two copies of the model may not fit
        config = json.loads((self.path / "config.json").read_bytes())
        packed = (config.get("quantization_config") or {}).get("quant_method") in ("gptq", "awq")
        options = loading.placement(self.path, packed) | ({"device_map": "cpu"} if cpu else {})
        # Plain from_pretrained obeys a config that says float16, the type that can overflow.
        half = not packed and "float16" in (config.get("dtype"), config.get("torch_dtype"))
        options["dtype"] = dtype or ("float16" if half else options["dtype"])
        self.tokenizer = AutoTokenizer.from_pretrained(self.path, trust_remote_code=self.trust)
        own_code = self.trust and "auto_map" in config
        with quiet_gptqmodel() if packed else nullcontext(), _marking_unset_memory(own_code):
            self.model, info = AutoModelForCausalLM.from_pretrained(
                self.path, trust_remote_code=self.trust, output_loading_info=True, **options
            )
        self.dtype, self.device = options["dtype"], self.model.device.type
        self.setting = f"transformers, {self.dtype}, {self.device}"
        self.missing_weights = sorted(info["missing_keys"])
        buffers = self.model.named_buffers() if own_code else []
        self.unset_buffers = [name for name, buffer in buffers if _is_unset(buffer)]

    def safer_settings(self) -> Settings:
        wider = [("float32", {"dtype": "float32"})] * (self.dtype != "float32")
        return wider + [("the CPU", {"dtype": "float32", "cpu": True})] * (self.device != "cpu")

    def encode(self, text: str, first: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=first)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(self, ids: list[int]) -> np.ndarray:
        import torch

        with torch.no_grad():
            output = self.model(input_ids=torch.tensor([ids], device=self.model.device))
        return output.logits[0].float().cpu().numpy()

    def bad_weights(self) -> list[str]:
        stored = [(n, p) for n, p in self.model.named_parameters() if not p.is_meta]
        return [name for name, weights in stored if not weights.float().isfinite().all()]

    def first_bad_layer(self, ids: list[int]) -> str:
        """The first module whose output holds NaN or infinity."""
        import torch

        failed: list[str] = []
        names = {module: name for name, module in self.model.named_modules()}

        def watch(module: Any, inputs: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            if torch.is_tensor(first) and not first.isfinite().all():
                failed.append(names[module])

        # A module finishes before the one that contains it, so the first name is the innermost.
        hooks = [module.register_forward_hook(watch) for module in names]
        self.logits(ids)
        for hook in hooks:
            hook.remove()
        return next(iter(failed), "")

    def answer(self, messages: list[dict[str, str]], max_tokens: int) -> Answer:
        import torch

        if not (facts := _usable_template(self.path)):
            return "", None, False
        # Not apply_chat_template, which sets no limit on a template that never ends.
        tokens = self.tokenizer.special_tokens_map
        prompt = render(facts.template, messages, enable_thinking=False, **tokens)
        ids = torch.tensor([self.encode(prompt, first=False)], device=self.model.device)
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
        )
        new = output[0, ids.shape[1] :].tolist()
        ended = len(new) < max_tokens
        return prompt, self.decode(new[:-1] if ended else new), ended


@contextmanager
def _marking_unset_memory(wanted: bool) -> Iterator[None]:
    """In deterministic mode torch.empty gives NaN, or the largest integer, instead of leftovers.

    A buffer that nothing fills then shows on every run, and not only on an unlucky one.
    """
    import torch

    torch.use_deterministic_algorithms(wanted, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _is_unset(buffer: Any) -> bool:
    import torch

    if buffer.is_meta or not buffer.numel():
        return False
    if buffer.dtype in (torch.int32, torch.int64):
        return bool((buffer == torch.iinfo(buffer.dtype).max).all())
    return bool(buffer.isnan().all())


class GgufPatient:
    # llama.cpp refuses a file that lacks a tensor, and computes its own buffers.
    missing_weights: list[str] = []
    unset_buffers: list[str] = []

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, dtype: str | None, cpu: bool = False) -> None:
        self.api = import_llama_cpp()
        self.llm: Any = None  # two copies of the model may not fit
        options: dict[str, Any] = {"n_gpu_layers": 0} if cpu else {}
        self.llm = loading.load(self.path, n_ctx=2048, logits_all=True, **options)
        self.on_gpu = self.api.llama_supports_gpu_offload() and self.llm.model_params.n_gpu_layers
        self.setting = f"llama.cpp, {'gpu' if self.on_gpu else 'cpu'}"

    def safer_settings(self) -> Settings:
        return [("the CPU", {"dtype": None, "cpu": True})] if self.on_gpu else []

    def encode(self, text: str, first: bool = True) -> list[int]:
        return self.llm.tokenize(text.encode(), add_bos=first, special=True)

    def decode(self, ids: list[int]) -> str:
        return self.llm.detokenize(ids, special=True).decode(errors="replace")

    def logits(self, ids: list[int]) -> np.ndarray:
        self.llm.reset()
        self.llm.eval(ids)
        return self.llm.scores[: len(ids)]

    def bad_weights(self) -> list[str]:
        shards = [gguf.read_header(shard) for shard in gguf.shards(self.path)]
        return [t.name for h in shards for t in h.tensors if not _is_finite(h.path, t)]

    def first_bad_layer(self, ids: list[int]) -> str:
        return ""  # llama.cpp does not show its layers' outputs

    def answer(self, messages: list[dict[str, str]], max_tokens: int) -> Answer:
        if not (facts := _usable_template(self.path)):
            return "", None, False
        prompt = render(
            facts.template,
            messages,
            add_generation_prompt=True,
            enable_thinking=False,
            bos_token=facts.bos,
            eos_token=facts.eos,
        )
        ids = self.encode(prompt, first=not (facts.bos and prompt.startswith(facts.bos)))
        vocabulary = self.api.llama_model_get_vocab(self.llm.model)
        new: list[int] = []
        for token in self.llm.generate(ids, temp=0):
            if self.api.llama_vocab_is_eog(vocabulary, token) or len(new) == max_tokens:
                break
            new.append(token)
        return prompt, self.decode(new), len(new) < max_tokens


def _is_finite(path: Path, tensor: gguf.Tensor) -> bool:
    """Of a quantized block, only the float16 scale can be NaN. Rarer types are not searched."""
    data = np.memmap(path, np.uint8, "r", tensor.offset, tensor.bytes)
    if tensor.type in ("F32", "F16"):
        return bool(
            np.isfinite(data.view(np.float32 if tensor.type == "F32" else np.float16)).all()
        )
    if tensor.type == "BF16":  # numpy lacks this type; all eight exponent bits set means trouble
        return not (data.view(np.uint16) & 0x7F80 == 0x7F80).any()
    if tensor.type not in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"):
        return True
    block_bytes = next(size for name, _, size in gguf.TENSOR_TYPES.values() if name == tensor.type)
    blocks = data.view(np.float16).reshape(-1, block_bytes // 2)
    return bool(np.isfinite(blocks[:, -1 if tensor.type == "Q6_K" else 0]).all())


Patient = TransformersPatient | GgufPatient
