"""Checks a GGUF model: its shards, their lengths, and what its header says."""

import re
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
CONVERT_AGAIN = "Convert its source again:\naidemo quantize FOLDER --to Q8_0 --out new.gguf"


def read_shards(path: Path) -> tuple[list[gguf.Header], list[Finding]]:
    """The headers of a model's files, and a finding for each file that is not whole."""
    shards = [path.with_name(name) for name in gguf.shard_names(path.name)]
    if missing := [shard for shard in shards if not (shard.exists() or shard.is_symlink())]:
        message = f"Shards are missing: {some(s.name for s in missing)}. All must be side by side."
        return [], [Finding("error", missing[0].name, message, download_fix(missing[0]))]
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
    return headers, findings


def check_gguf(path: Path) -> list[Finding]:
    headers, damaged = read_shards(path)
    if damaged:
        return damaged
    first, file = headers[0], headers[0].path.name
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    declared = number(first.setting("block_count"))
    declared -= number(first.setting("nextn_predict_layers"))  # a converter may leave these out
    layers = {found[1] for name in tensors if (found := re.match(r"blk\.(\d+)\.", name))}
    embedding, tokens = tensors.get("token_embd.weight"), len(_list(first, "tokens"))
    if first.metadata.get("general.type") == "adapter":
        message = "This is an adapter without its base model, and cannot run alone."
        fix = f"aidemo.load(BASE_GGUF, lora_path={str(first.path)!r})"
        return [Finding("error", file, message, fix)]
    if first.architecture == "clip":
        message = "This is a vision or audio projector. It goes beside a language model's GGUF."
        return [Finding("info", file, message, "")]
    if (count := number(first.metadata.get("split.count"))) > len(headers):
        message = f"It is one of {count} shards, but was renamed, so the others cannot be found."
        fix = f"Give each shard back its name, of the form NAME-00001-of-{count:05}.gguf"
        return [Finding("error", file, message, fix)]
    if not tensors:
        message = "It holds no tensors: it is a vocabulary, or a conversion found no weights."
        return [Finding("error", file, message, CONVERT_AGAIN)]
    if 0 < len(layers) < declared:
        message = f"It declares {declared} layers and holds {len(layers)}: its source lacked some."
        return [Finding("error", file, message, CONVERT_AGAIN)]
    if embedding and tokens and embedding.shape[1:] != (tokens,):
        message = f"It has {tokens:,} tokens, but another model's embedding, {embedding.shape}."
        return [Finding("error", file, message, CONVERT_AGAIN)]
    chats = first.setting("attention.causal", True) and not first.setting("pooling_type")
    return list(check_template(header_facts(first))) if chats else []


def _list(header: gguf.Header, key: str) -> list:
    value = header.metadata.get(f"tokenizer.ggml.{key}")
    return value if isinstance(value, list) else []


def header_facts(header: gguf.Header) -> ChatFacts:
    tokens, kinds = _list(header, "tokens"), _list(header, "token_type")

    def text(role: str) -> str:
        id_ = header.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return str(tokens[id_]) if isinstance(id_, int) and 0 <= id_ < len(tokens) else ""

    typed = enumerate(zip(tokens, kinds, strict=False))
    control = {str(token): id_ for id_, (token, kind) in typed if kind in (CONTROL, USER_DEFINED)}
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
