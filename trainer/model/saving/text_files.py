"""Write the files beside a result's weights: the tokenizer, the chat template, the stop tokens and the processor."""

import copy
import json
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.data.templates import tokenizer_setup
from trainer.data.templates.formatter import Formatter
from trainer.errors import UsageError
from trainer.model.loading import stored
from trainer.model.saving import base_files
from trainer.model.saving.card import Provenance
from trainer.model.vision import processing
from trainer.runtime import console
from trainer.settings import redaction
from trainer.settings.groups.data import DataSettings

CHAT_SETTINGS = ("system_prompt", "chat_template_kwargs", "template_date")


def write(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, provenance: Provenance) -> None:
    """`provenance` says how the model was prompted in training. It is empty for an adapter that was made elsewhere."""
    base = stored.of(model).source
    if base:
        base_files.copy_the_rest(folder, base)
        max_pixels = provenance.get("max_pixels")
        if max_pixels and (processor := processing.load(base, base.config(), tokenizer, max_pixels)):
            processing.save_changes(folder, processor)
    formatter = _formatter(tokenizer, provenance)
    if formatter and provenance and not provenance.get("plain_text"):
        tokenizer = _with_training_templates(formatter, provenance)
    base_files.write_tokenizer(folder, tokenizer, base)
    _write_generation_config(folder / "generation_config.json", model, tokenizer, formatter)


def _formatter(tokenizer: PreTrainedTokenizerBase, provenance: Provenance) -> Formatter | None:
    chat_settings = {name: provenance.get(name) for name in CHAT_SETTINGS}
    prompt_template = provenance.get("prompt_template")
    try:
        settings = DataSettings(**chat_settings, prompt_template=prompt_template and json.dumps(prompt_template))
        return Formatter(tokenizer, settings)
    except UsageError:  # An adapter that was made elsewhere may have a template that we can't follow.
        return None


def _with_training_templates(formatter: Formatter, provenance: Provenance) -> PreTrainedTokenizerBase:
    """The tokenizer, with chat templates that render prompts as training did."""
    templates = formatter.saved_templates()
    texts = [str(provenance.get(name)) for name in (*CHAT_SETTINGS, "prompt_template")]
    if redaction.KEY in provenance or any(console.redact(text) != text for text in texts):
        console.notice(
            "The run's prompt holds a secret, so it is not saved in the chat template. Send it with each request."
        )
        return formatter.tokenizer
    tokenizer = copy.copy(formatter.tokenizer)
    tokenizer.chat_template = templates if len(templates) > 1 else templates["default"]
    return tokenizer


def _write_generation_config(
    path: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, formatter: Formatter | None
) -> None:
    """Make generation stop where the training data does, and wherever the base stopped."""
    if not path.is_file():
        config = GenerationConfig.from_dict(getattr(model, "generation_config", GenerationConfig()).to_dict())
        config.pad_token_id = tokenizer.pad_token_id
        config.to_json_file(path)  # save_pretrained refuses configs that many bases have.

    def set_stop_ids(content: base_files.JsonObject) -> None:
        eos = content.get("eos_token_id")
        stop_ids = formatter.stop_ids(eos) if formatter else tokenizer_setup.stop_ids(tokenizer, None, eos)
        base_stop_ids = set(eos if isinstance(eos, list) else [eos]) - {None}
        if set(stop_ids) != base_stop_ids:
            content.pop("_from_model_config", None)
            content["eos_token_id"] = stop_ids

    base_files.edit_json(path, set_stop_ids)
