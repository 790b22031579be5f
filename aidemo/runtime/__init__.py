"""Running a model: its two loaders, its logits, our patches to gptqmodel, and child processes."""
