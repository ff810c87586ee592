"""Give a chat template each image as a content part, and put the image's mark where the template placed it."""

import re

from trainer.data.formats.messages import Message
from trainer.data.images import image
from trainer.data.readers.rows import BadRowError
from trainer.data.templates import marks

# A text's marks stay with an image beside them. As a part of their own, they would change what a template writes.
_TEXT_MARK = rf"(?:{marks.LEFT}\d+[a-z]\d*{marks.RIGHT})?"
IMAGE = re.compile(f"({_TEXT_MARK}{image.MARK_START}[0-9a-f]{{16}}{image.MARK_END}{_TEXT_MARK})")


def split(message: Message, images: list[str]) -> Message:
    """The message with its content in parts, if it has images. Their marks are added to `images`."""
    if image.MARK_START not in (message["content"] or ""):
        return message
    parts = []
    for number, piece in enumerate(IMAGE.split(message["content"])):
        if number % 2:
            parts.append({"type": "image"})
            images.append(piece)
        elif piece:
            parts.append({"type": "text", "text": piece})
    return message | {"content": parts}


def put_back(text: str, placeholder: str, images: list[str]) -> str:
    first, *pieces = text.split(placeholder)
    if len(pieces) != len(images):
        raise BadRowError(
            f"it has {len(images)} image(s), and the chat template shows {len(pieces)}. Use the model's own template, "
            "and put images in the user's messages"
        )
    return first + "".join(mark + piece for mark, piece in zip(images, pieces, strict=True))
