"""Checks that the tokenizer and the processor are there, and that they fit the weights."""

import re
from collections.abc import Iterator
from typing import Any

from aidemo.checks.code import transformers_lacks
from aidemo.checks.finding import Finding, repairable
from aidemo.files.folder import Folder, table
from aidemo.wording import some

VOCABULARY_FILE = re.compile(r"(tokenizer|tekken)\.json|vocab\.\w+|.*\.(model|tiktoken|spm)")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
BYTE_TOKENIZERS = ("ByT5", "Canine", "Perceiver", "Dia")  # these need no vocabulary
MEDIA = re.compile("image|audio|video|img", re.IGNORECASE)


def ordinary_tokens(folder: Folder) -> dict[str, int]:
    """Empty for a vocabulary in a binary format, such as sentencepiece's."""
    vocabulary = table(folder.json.get("tokenizer.json", {}).get("model")).get("vocab")
    if isinstance(vocabulary, list):  # a Unigram model lists (text, score) in the order of ids
        return {str(e[0]): n for n, e in enumerate(vocabulary) if isinstance(e, list) and e}
    return _ids(table(vocabulary) or folder.json.get("vocab.json", {}))


def added_tokens(folder: Folder) -> dict[str, int]:
    """Control tokens, and tokens added in training. Three files can each list some."""
    tokens = dict(folder.json.get("added_tokens.json", {}))
    for id_, entry in table(folder.tokenizer_config.get("added_tokens_decoder")).items():
        tokens[token_text(entry)] = int(id_) if re.fullmatch("[0-9]{1,9}", id_) else None
    listed = folder.json.get("tokenizer.json", {}).get("added_tokens")
    for entry in listed if isinstance(listed, list) else []:
        tokens[token_text(entry)] = table(entry).get("id")
    return _ids(tokens)


def named_token(folder: Folder, name: str) -> str:
    """The text of "eos_token", "bos_token" and the like."""
    older = folder.json.get("special_tokens_map.json", {})
    return token_text(folder.tokenizer_config.get(name) or older.get(name))


def token_text(entry: Any) -> str:
    return str((entry.get("content") if isinstance(entry, dict) else entry) or "")


def _ids(tokens: dict[str, Any]) -> dict[str, int]:
    return {text: id_ for text, id_ in tokens.items() if isinstance(id_, int)}


def has_vocabulary(folder: Folder) -> bool:
    return any(VOCABULARY_FILE.fullmatch(name) for name in folder.names)


def check_tokenizer(folder: Folder) -> Iterator[Finding]:
    named = str(folder.tokenizer_config.get("tokenizer_class") or "")
    own_code = "auto_map" in folder.tokenizer_config
    reads_text = folder.is_language_model or folder.embedding_rows
    has_merges = folder.names & {"tokenizer.json", "merges.txt"}
    if not has_vocabulary(folder):
        if reads_text and not own_code and not named.startswith(BYTE_TOKENIZERS):
            message = "There is no vocabulary: no tokenizer.json, tokenizer.model or vocab file. "
            why = "model.save_pretrained() saves the weights and the config, but not the tokenizer."
            yield repairable(folder, "tokenizer.json", message + why)
    elif named.startswith(("GPT2", "Qwen2", "Roberta")) and not has_merges:
        message = f"{named} needs tokenizer.json, or this file beside vocab.json. Neither is here."
        yield repairable(folder, "merges.txt", message)
    if named and not own_code and transformers_lacks(named):
        message = f"Tokenizer class {named} does not exist in this transformers. "
        message += "Its code was left behind, or it needs a newer version."
        spare = "tokenizer.json" in folder.names
        message += " Unsure: tokenizer.json, which is used instead, may differ." if spare else ""
        yield repairable(folder, "tokenizer_config.json", message, "warning" if spare else "error")
    rows, ordinary, added = folder.embedding_rows, ordinary_tokens(folder), added_tokens(folder)
    if not rows or not ordinary:
        return
    file = "tokenizer.json" if "tokenizer.json" in folder.json else "vocab.json"
    size = max(ordinary.values()) + 1
    evidence = f"It has {size:,} tokens, and the embedding has {rows:,} rows."
    # Placeholders for pictures and sound are replaced before the embedding sees them.
    beyond = [text for text, id_ in added.items() if id_ >= rows and not MEDIA.search(text)]
    if size > rows:
        yield repairable(folder, file, f"{evidence} The tokenizer is another model's.")
    elif beyond:
        message = f"The embedding has no row for the added {some(beyond)}, so IndexError follows."
        fix = "Before training, call model.resize_token_embeddings(len(tokenizer)). If they were "
        fix += "never trained, use the base model's tokenizer files."
        only_padding = beyond == [named_token(folder, "pad_token")]
        yield Finding("warning" if only_padding else "error", file, message, fix)
    elif size + len(added) < 0.75 * rows and folder.is_language_model:  # a little is padding
        yield repairable(folder, file, f"{evidence} Unsure: it may be another model's.", "warning")


def check_processor(folder: Folder) -> Iterator[Finding]:
    signs = ("vision_config", "audio_config", "num_channels", "num_mel_bins")
    sign = next((key for key in signs if folder.config.get(key)), None)
    if not sign or folder.names & set(PROCESSOR_FILES):
        return
    message = f"config.json has {sign}, but no processor was saved to prepare pictures or sound."
    doubt = " Unsure: its own code may do without one." if "auto_map" in folder.config else ""
    yield repairable(folder, PROCESSOR_FILES[0], message + doubt, "warning" if doubt else "error")
