"""What servers must be told to give tokens the rotary angles that they had in training."""

from trainer.inference.loaded_model import LoadedModel


def longest_example(model: LoadedModel) -> int:
    """In tokens; 0 if it is unknown. Version 1 recorded only the length at which it cut."""
    provenance = model.stored.provenance
    return provenance.get("longest_example") or provenance.get("max_length") or 0


def metadata(model: LoadedModel) -> dict[str, float]:
    """GGUF entries."""
    if context := short_context(model):
        return {"phi3.context_length": context}
    config = model.config.get_text_config()
    if config.model_type != "ministral3":
        return {}
    # Ollama reads these under other names than the converter writes, and otherwise scales attention wrongly.
    names = {
        "scaling.mscale": "mscale",
        "scaling.mscale_all_dim": "mscale_all_dim",
        "scaling_beta": "llama_4_scaling_beta",
    }
    return {f"mistral3.rope.{entry}": float(config.rope_parameters.get(key) or 0) for entry, key in names.items()}


def limits(model: LoadedModel) -> list[str]:
    if context := short_context(model):
        return [f"the context is {context:,} tokens: a larger one has other rotary angles than training"]
    return []


def short_context(model: LoadedModel) -> int | None:
    """Servers pick LongRoPE's angles by the size of their context, and transformers by the length of the text."""
    config = model.config
    if config.model_type != "phi3" or config.rope_parameters["rope_type"] != "longrope":
        return None
    limit = config.rope_parameters["original_max_position_embeddings"]
    return limit if 0 < longest_example(model) <= limit else None
