"""The Jinja template that goes into the GGUF: the run's own, behind lines that do what tunecrate did around it."""

import re
from typing import Any

from trainer.data import tokenizer as tokenizers
from trainer.serving import layout
from trainer.serving.target import Target

SET_BY_SERVER = ("enable_thinking", "date_string", "datetime")
DATE_FORMAT = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1""")
# The first message is the user's in any chat that such a template takes.
FOLD_SYSTEM = (
    "{%- if messages[0]['role'] == 'system' and messages | length > 1 %}"
    "{%- set messages = [{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}]"
    " + messages[2:] %}{%- endif %}"
)


def text(target: Target) -> str:
    formatter = target.format.formatter
    if not (target.format.is_chat and formatter.template):
        return _for_one_message(target.layout)
    own = tokenizers.template_sources(formatter.tokenizer)["default"]
    lines = [f"{{%- set {name} = {_literal(value)} %}}" for name, value in formatter.template_kwargs.items()]
    unset = [name for name in SET_BY_SERVER if formatter.template.reads(name) and name not in formatter.template_kwargs]
    lines += [f"{{%- set {name} = undefined_as_in_training %}}" for name in unset]
    if dates := {match[2]: formatter.today.strftime(match[2]) for match in DATE_FORMAT.finditer(own)}:
        lines.append(f"{{%- macro strftime_now(format) %}}{{{{ {_literal(dates)}[format] }}}}{{%- endmacro %}}")
    if formatter.system:
        opening = _literal([{"role": "system", "content": formatter.system}])
        lines.append(
            f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {opening} + messages %}}{{%- endif %}}"
        )
    lines += [] if formatter.template.takes_system else [FOLD_SYSTEM]
    lines += ['{%- if true %}{{ " " }}{%- endif %}'] * bool(target.leading_space)
    ending = formatter.template.unprompted and f"{{{{- {_literal(formatter.template.unprompted)} }}}}"
    # Jinja drops the line break after a block, and the one at the end of a template.
    return "".join(f"{line}\n" for line in lines) + own.removesuffix("\n") + (ending or "\n")


def _for_one_message(form: layout.Layout) -> str:
    def printing(gaps: layout.Gaps) -> str:
        before = " + messages[0]['content'] + ".join(map(_literal, gaps.before_only.split(layout.SYSTEM)))
        return f"{{{{ {before} + messages[-1]['content'] + {_literal(gaps.after_last)} }}}}"

    given, usual = printing(form.with_system), printing(form.without_system)
    return f"{{% if messages[0]['role'] == 'system' %}}{given}{{% else %}}{usual}{{% endif %}}"


def _literal(value: Any) -> str:
    """With only the escapes that llama.cpp's Jinja knows."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, str):
        return '"' + value.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})) + '"'
    return str(value).lower()
