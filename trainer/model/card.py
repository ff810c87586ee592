"""What a result says about itself: a model card for people, and its provenance for `eval` and `merge`."""

from pathlib import Path
from typing import Any

import yaml

from trainer import __version__, console, files
from trainer.errors import UsageError
from trainer.model.source import ModelSource

PROVENANCE = "tunecrate.json"
# How the training data was put to the model, which is how it should be asked later.
FORMAT_SETTINGS = ("prompt_template", "system_prompt", "template_date", "max_length")


def write(folder: Path, provenance: dict[str, Any], is_adapter: bool) -> None:
    provenance = console.fit_for_json({**provenance, "tunecrate": __version__})
    files.write_json(folder / PROVENANCE, provenance)
    base = provenance["base_model"]
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tunecrate"],
    }
    if not Path(base).is_absolute():
        header["base_model"] = base
    package, loader = ("peft", "AutoPeftModelForCausalLM") if is_adapter else ("transformers", "AutoModelForCausalLM")
    # Indented blocks show their text as it is, whatever is in it.
    facts = "".join(
        f"    {line}\n" for line in yaml.safe_dump(provenance, allow_unicode=True, sort_keys=False).splitlines()
    )
    text = (
        f"---\n{yaml.safe_dump(header)}---\n\n# {'An adapter' if is_adapter else 'A model'} made with tunecrate\n\n"
        f'    from {package} import {loader}\n\n    model = {loader}.from_pretrained("PATH_OF_THIS_FOLDER")\n\n'
        f"The licences of the base model and of the data apply.\n\n## Origin\n\n{facts}"
    )
    files.write_text(folder / "README.md", text)


def read(source: ModelSource) -> dict[str, Any]:
    """Empty for a model made elsewhere."""
    path = source.file(PROVENANCE) if source.is_local else None
    try:
        return files.read_json(path) if path else {}
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Copy it again, or remove it.") from None


def refuse_occupied(target: Path, flag: str) -> None:
    """Only a result of ours may be replaced."""
    visible = [path for path in target.iterdir() if path.name[0] != "."] if target.is_dir() else []
    if target.is_file() or (visible and not (target / PROVENANCE).exists()):
        raise UsageError(f"{target} holds files that tunecrate didn't write. Choose an empty or new {flag}.")
