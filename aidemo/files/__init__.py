"""Reading models without loading them: GGUF, safetensors, a model's folder, memory."""
