"""Write Ollama's Modelfile. Its template is Go's, so it is built from the layout and not translated from Jinja."""

from trainer.serving import layout
from trainer.serving.layout import Layout
from trainer.serving.prompt_format import system
from trainer.serving.target import Target

OLLAMA_CONTEXT = 4096  # Its default. It cuts a longer prompt without a word.
ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}


def text(target: Target, gguf: str, max_length: int) -> str:
    lines = [f"# Note: {limit}." for limit in target.limits()]
    lines += [f"FROM ./{gguf}", f'TEMPLATE """{template(target.layout)}"""']
    # The template has the system prompt in any case, for a text that a Modelfile can't hold.
    own, chat = target.format.formatter.system, layout.probe(1)
    if own and _can_hold(own) and target.layout.render([system(own), *chat]) == target.layout.render(chat):
        lines.append(f'SYSTEM """{own}"""')
    lines += [f'PARAMETER stop """{stop}"""' for stop in target.stop_texts if _can_hold(stop)]
    # As `eval` and `chat` answer. Ollama's own defaults sample, and punish the repeats that JSON needs.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    lines += [f"PARAMETER num_ctx {max_length}"] * (max_length > OLLAMA_CONTEXT)
    return "\n".join(lines) + "\n"


def template(form: Layout) -> str:
    def gap(name: str) -> str:
        given, usual = getattr(form.with_system, name), getattr(form.without_system, name)
        if given == usual:
            return _printing(usual)
        return f"{{{{ if $.System }}}}{_printing(given)}{{{{ else }}}}{_printing(usual)}{{{{ end }}}}"

    if form.keeps_history:
        turn = [
            '{{- if eq .Role "assistant" }}{{ .Content }}',
            '{{- else if eq .Role "user" }}',
            "{{- if and $first $last }}" + gap("before_only"),
            "{{- else if $first }}" + gap("before_first"),
            "{{- else if $last }}" + gap("before_last"),
            "{{- else }}" + gap("before_next"),
            "{{- end }}{{ .Content }}{{ $first = false }}",
            "{{- if $last }}" + gap("after_last"),
            "{{- else }}" + gap("before_answer"),
            "{{- end }}",
        ]
    else:
        turn = ["{{- if $last }}" + gap("before_only") + "{{ .Content }}" + gap("after_last")]
    head = ["{{- $first := true }}"] * form.keeps_history + ["{{- range $at, $_ := .Messages }}"]
    return "\n".join([*head, "{{- $last := eq (len (slice $.Messages $at)) 1 }}", *turn, "{{- end }}", "{{- end }}"])


def _printing(gap: str) -> str:
    """Go's actions that print a gap. In a string literal, no text can be mistaken for an action."""
    literals = ('{{ "' + "".join(map(_escaped, part)) + '" }}' if part else "" for part in gap.split(layout.SYSTEM))
    return "{{ $.System }}".join(literals)


def _escaped(character: str) -> str:
    return ESCAPES.get(character, character if character.isprintable() else f"\\U{ord(character):08x}")


def _can_hold(value: str) -> bool:
    """A Modelfile has no escapes, and its reader drops the characters that aren't printable."""
    is_whole = value == value.strip().strip('"') and '"""' not in value
    return is_whole and value.replace("\n", "").isprintable()
