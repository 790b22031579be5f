"""llama.cpp and transformers behind one small face: token ids in, logits out."""

import inspect
from typing import Any

import numpy as np

from aidemo.machine.engine import import_llama_cpp


class LlamaLogits:
    """Uses llama.cpp's C functions: `Llama.eval` gives logits for every token or for none."""

    def __init__(self, llm: Any) -> None:
        self.llm, self.api, self.position = llm, import_llama_cpp(), 0
        self.name = f"llama-cpp-python {self.api.__version__}"
        layers = llm.model_params.n_gpu_layers if self.api.llama_supports_gpu_offload() else 0
        self.on_gpu = layers != 0
        count = layers if 0 < layers < 10_000 else "all"
        self.device = f"GPU, layers: {count}" if self.on_gpu else f"CPU, threads: {llm.n_threads}"

    def reset(self) -> None:
        """Forget every token read so far."""
        self.api.llama_memory_clear(self.api.llama_get_memory(self.llm.ctx), False)
        self.position = 0

    def read(self, ids: list[int], keep: int = 1) -> np.ndarray:
        """Read on from the last call. Return a row of logits for each of the last `keep` ids."""
        batch = self.api.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index] = token, self.position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index >= len(ids) - keep
        status = self.api.llama_decode(self.llm.ctx, batch)
        self.api.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama.cpp failed with status {status}. Try a smaller window.")
        self.position += len(ids)
        # A view of llama.cpp's own buffer, which the next call overwrites.
        logits = self.api.llama_get_logits(self.llm.ctx)
        return np.ctypeslib.as_array(logits, (keep, self.llm.n_vocab()))


class TransformersLogits:
    def __init__(self, model: Any) -> None:
        import torch
        import transformers

        self.model, self.cache = model, None
        recent = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if recent else "past_key_values"
        self.name = f"transformers {transformers.__version__}, {model.dtype}".replace("torch.", "")
        self.on_gpu = model.device.type != "cpu"
        threads = torch.get_num_threads()
        self.device = f"GPU, {model.device}" if self.on_gpu else f"CPU, threads: {threads}"

    def reset(self) -> None:
        self.cache = None

    def read(self, ids: list[int], keep: int = 1) -> np.ndarray:
        import torch

        inputs = {self._cache_name: self.cache, "use_cache": True, "logits_to_keep": keep}
        if keep == len(ids):
            del inputs["logits_to_keep"]  # which a repository's own code may not take
        with torch.inference_mode():
            output = self.model(torch.tensor([ids], device=self.model.device), **inputs)
        self.cache = getattr(output, self._cache_name, None)
        # Copying to the CPU also waits for a GPU to finish, so timings are true.
        return output.logits[0, -keep:].float().cpu().numpy()


Logits = LlamaLogits | TransformersLogits
