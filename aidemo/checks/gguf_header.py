"""Checks a GGUF model: its shards, their lengths, and what its header says."""

import re
from collections.abc import Iterator
from pathlib import Path

from aidemo.checks.finding import Finding, download_fix, quote
from aidemo.checks.template import ChatFacts, check_template
from aidemo.files import damage, gguf
from aidemo.files.folder import number
from aidemo.wording import some

CONTROL, USER_DEFINED = 3, 4  # values of tokenizer.ggml.token_type
# llama.cpp stops at a token with one of these names, whatever the header says.
STOPS_BY_NAME = {
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<eos>", "</s>", "<EOT>", "[EOT]"),
    *("[EOS]", "[e~[", "<｜end▁of▁sentence｜>"),
}
CONVERT_AGAIN = (
    "Check the folder that it was made from, and convert that again:\n"
    "aidemo doctor FOLDER && aidemo quantize FOLDER --to Q8_0 --out new.gguf"
)


def check_gguf(path: Path) -> list[Finding]:
    shards = [path.with_name(name) for name in gguf.shard_names(path.name)]
    if missing := [shard for shard in shards if not (shard.exists() or shard.is_symlink())]:
        message = f"Shards are missing: {some(s.name for s in missing)}. All must be side by side."
        return [Finding("error", missing[0].name, message, download_fix(missing[0]))]
    headers, findings = [], []
    for shard in shards:
        try:
            damage.check_start(shard)
            headers.append(gguf.read_header(shard))
            size = shard.stat().st_size
            damage.check_size(size, size + headers[-1].missing_bytes)
        except (ValueError, OSError) as error:
            cause = error.cause if isinstance(error, gguf.GgufError) else str(error)
            findings.append(Finding("error", shard.name, cause, download_fix(shard)))
    return findings or list(_check_contents(headers))


def _check_contents(headers: list[gguf.Header]) -> Iterator[Finding]:
    first, file = headers[0], headers[0].path.name
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    if first.metadata.get("general.type") == "adapter":
        message = "This is an adapter without its base model, and cannot run alone."
        fix = f"aidemo.load(BASE_GGUF, lora_path={str(first.path)!r})"
        yield Finding("error", file, message, fix)
    elif first.architecture == "clip":
        message = "This is a vision or audio projector. It goes beside a language model's GGUF."
        yield Finding("info", file, message, "")
    elif (count := number(first.metadata.get("split.count"))) > len(headers):
        message = f"It is one of {count} shards, but was renamed, so the others cannot be found."
        fix = f"Give each shard back its name, of the form NAME-00001-of-{count:05}.gguf"
        yield Finding("error", file, message, fix)
    elif fault := _disagreement(first, tensors):
        yield Finding("error", file, fault, CONVERT_AGAIN)
    elif first.setting("attention.causal", True) and not first.setting("pooling_type"):
        yield from check_template(header_facts(first))


def _disagreement(header: gguf.Header, tensors: dict[str, gguf.Tensor]) -> str:
    if not tensors:
        return "It holds no tensors: it is a vocabulary alone, or a conversion found no weights."
    declared = number(header.setting("block_count"))
    declared -= number(header.setting("nextn_predict_layers"))  # a converter may leave these out
    layers = {found[1] for name in tensors if (found := re.match(r"blk\.(\d+)\.", name))}
    if layers and len(layers) < declared:
        return f"It declares {declared} layers and holds {len(layers)}. Its source was incomplete."
    embedding, tokens = tensors.get("token_embd.weight"), _list(header, "tokens")
    if embedding and tokens and embedding.shape[1:] != (len(tokens),):
        evidence = f"It has {len(tokens):,} tokens, but the embedding's shape is {embedding.shape}."
        return f"{evidence} Tokenizer and weights came from different models."
    return ""


def _list(header: gguf.Header, key: str) -> list:
    value = header.metadata.get(f"tokenizer.ggml.{key}")
    return value if isinstance(value, list) else []


def header_facts(header: gguf.Header) -> ChatFacts:
    tokens, kinds = _list(header, "tokens"), _list(header, "token_type")

    def text(role: str) -> str:
        id_ = header.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return str(tokens[id_]) if isinstance(id_, int) and 0 <= id_ < len(tokens) else ""

    control = {
        str(token): id_
        for id_, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if kind in (CONTROL, USER_DEFINED)
    }
    template = str(header.metadata.get("tokenizer.chat_template", ""))
    named = {text("eos"), text("eot"), text("eom")}
    return ChatFacts(
        name=header.path.name,
        template=template,
        template_file=header.path.name,
        bos=text("bos"),
        eos=text("eos"),
        # Without a template, a name in the vocabulary is no sign of a chat model.
        stops=named | STOPS_BY_NAME if template else named,
        stops_file=header.path.name,
        control=control,
        vocabulary=tokens or None,
        fix=f"pip install gguf\ngguf-new-metadata {quote(header.path)} new.gguf "
        "--chat-template-file chat_template.jinja --special-token eos END_OF_TURN_TOKEN",
    )
