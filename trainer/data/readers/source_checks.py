"""Refuse sources that would be read otherwise than the user means."""

import codecs
from pathlib import Path

from trainer.data.readers import excel_rows, file_rows
from trainer.data.readers.sources import MANY_IMAGES, Source
from trainer.errors import UsageError
from trainer.storage import decoding


def refuse_unread_images(sources: list[Source]) -> None:
    """For a model that takes images, if no row has named one."""
    for source in sources:
        if source.images_beside:
            raise UsageError(
                f"{source.entry} holds {source.images_beside:,} images, and {source.name} names none of them. For a "
                f"subfolder per class, move that file out, or give --data '{source.entry}/**/*.jpg'. For captions, "
                "list them in a table with `image` and `caption`. For the text alone, name its files in --data."
            )
        if source.kind == "xlsx" and excel_rows.count_pictures(Path(source.name)) >= MANY_IMAGES:
            raise UsageError(
                f"{source.name} has pictures pasted into it, which aren't read. Save them as files, and name those in "
                "an `image` column. For the text alone, save the sheet as CSV."
            )


def refuse_shared_sheet(train: list[Source], held_out: list[Source], sheet: str, split: str | None) -> None:
    """Refuse to hold out the sheet that --sheet trains on, unless `split` asks for it or for some of its rows."""
    if split:
        return
    checksums = {source.checksum for source in train if source.kind == "xlsx"}
    for source in held_out:
        if source.checksum in checksums and excel_rows.is_same_title(source.sheet or sheet, sheet):
            titles = ", ".join(excel_rows.sheet_titles(Path(source.name)))
            raise UsageError(
                f"--eval_data would hold out sheet {sheet} of {source.name}, which also trains. Give --eval_split "
                f"with one of: {titles}."
            )


def refuse_mixed_encodings(sources: list[Source], encoding: str) -> None:
    """`--encoding` is for all the text files, though it may have been meant for only some."""
    text_files = [
        source.name for source in sources if source.kind not in ("dataset", "images", *file_rows.BINARY_FORMATS)
    ]
    if len(text_files) < 2 or codecs.lookup(encoding).name.startswith("utf-8"):
        return
    for name in text_files:
        if decoding.is_non_ascii_utf8(Path(name)):
            raise UsageError(
                f"{name} is UTF-8, and --encoding {encoding} would garble it. Save the other files as UTF-8 too, "
                f"as `iconv -f {encoding} -t utf-8` does, and leave the flag out."
            )
