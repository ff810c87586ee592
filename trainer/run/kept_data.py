"""What a run keeps of its data: held-out rows, a teacher's answers, and a hash of each prompt that was trained on."""

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.store import held_out_rows
from trainer.data.store.answers import AnswersFolder
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.storage import files


def write(folder: RunFolder, dataset: Dataset) -> dict[str, str]:
    """Return each file's checksum, for the record."""
    folder.require_held()
    with files.replacing(folder.prompt_hashes) as partial:
        np.union1d(dataset.train.prompt_hashes, dataset.seen_prompts).astype("<u8").tofile(partial)
    if len(dataset.held_out):
        held_out_rows.write(folder.held_out, dataset)
    else:
        folder.held_out.unlink(missing_ok=True)
    kept = {path.name: files.checksum(path) for path in (folder.prompt_hashes, folder.held_out) if path.exists()}
    if dataset.teacher:
        kept |= {f"{folder.teacher.name}/{name}": checksum for name, checksum in dataset.teacher.checksums.items()}
    elif (of_earlier_run := AnswersFolder(folder.teacher)).holds_result():
        of_earlier_run.remove()
    return kept


def is_intact(folder: RunFolder, name: str, record: Record) -> bool:
    path = folder.path / name
    return path.is_file() and files.checksum(path) == record.get("kept_data", {}).get(name)


def trained_prompts(folder: RunFolder, record: Record) -> np.ndarray | None:
    """None for a run of version 1, or if the file is lost."""
    if not is_intact(folder, folder.prompt_hashes.name, record):
        return None
    return np.fromfile(folder.prompt_hashes, "<u8")
