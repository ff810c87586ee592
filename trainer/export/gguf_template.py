"""The Jinja template that goes into the GGUF: the one that results are saved with, behind what llama.cpp needs."""

from trainer.data.templates import saved_template
from trainer.export import projector
from trainer.export.serving_format import ServingFormat
from trainer.inference.prompt_format import system, user

SET_BY_SERVER = ("enable_thinking", "date_string", "datetime")


def text(serving: ServingFormat) -> str:
    formatter = serving.formatter
    if not serving.chat_template:

        def prompt(system_text: str, question: str) -> str:
            return serving.served_text([system(system_text), user(question)])

        return saved_template.for_one_question(prompt, None, "")
    lines = []
    for name in filter(serving.chat_template.reads, SET_BY_SERVER):
        is_given = name in formatter.template_kwargs
        value = saved_template.literal(formatter.template_kwargs[name]) if is_given else "undefined_as_in_training"
        lines.append(f"{{%- set {name} = {value} %}}")
    if serving.leading_space:
        lines.append('{%- if true %}{{ " " }}{%- endif %}')
    template = "".join(f"{line}\n" for line in lines) + formatter.saved_templates()["default"]
    return projector.fit_template(template, serving.images) if serving.images else template
