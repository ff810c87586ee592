"""The folder that `export` writes."""

from trainer.model.saving import card
from trainer.storage.ownership import OutputFolder

GGUF = "model.gguf"
MMPROJ = "mmproj.gguf"
MODELFILE = "Modelfile"
RECORD = "export.json"


class ExportFolder(OutputFolder):
    kind = "gguf"
    reserved = r"(model|mmproj)\.gguf|Modelfile|export\.json"
    markers = (MODELFILE, GGUF)
    optional = (card.README,)
