"""The folder that `export` writes."""

from trainer.model import card
from trainer.ownership import Output

GGUF, MODELFILE, RECORD = "model.gguf", "Modelfile", "export.json"


class ExportFolder(Output):
    kind = "gguf"
    reserved = r"model\.gguf|Modelfile|export\.json"
    markers = (MODELFILE, GGUF)
    optional = (card.README,)
