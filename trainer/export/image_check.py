"""Ask an export about images, as a client would, and compare its tokens and its answers with the trained model's."""

from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from trainer.data.formats.messages import Message
from trainer.data.images import decoding
from trainer.data.images.image import ids_among
from trainer.data.images.processor import ImageProcessor
from trainer.data.store.examples import Tokens
from trainer.data.templates import image_parts
from trainer.distributed.machine import Machine
from trainer.errors import CheckError
from trainer.export import check, llama_server, projector
from trainer.export.cases import Case
from trainer.export.check import Figures
from trainer.export.conversion import Conversion
from trainer.export.folder import GGUF, MMPROJ
from trainer.export.llama_server import Reply
from trainer.inference.loaded_model import LoadedModel
from trainer.model import structure
from trainer.model.loading import load
from trainer.model.runner import ModelRunner
from trainer.runtime import console, processes
from trainer.settings.groups.model import ComputeSettings

NEW_TOKENS = 16
MAX_DIVERGENCE = 0.3  # llama.cpp resizes with another filter, so it can't be as close as on text.
LINE_BREAKS = 2  # llama.cpp writes those around an image in a way of its own.
INSTEAD = "Serve the model with vLLM."


def run(conversion: Conversion, cases: list[Case], folder: Path) -> Figures:
    processor = conversion.serving.images
    assert processor
    console.say(f"Checking it on {len(cases)} prompt(s) with images.")
    context = max(len(case.prompt) for case in cases) * 2 + NEW_TOKENS  # With room to show a surplus of tokens.
    options = ["--mmproj", str(folder / MMPROJ), *projector.server_options(processor)]
    with llama_server.serving(conversion.tools.server, folder / GGUF, context, *options) as server:
        request = {"max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": True, "top_logprobs": check.TOP_TOKENS}
        replies = []
        differences = []
        for case in cases:
            messages = [_for_a_client(message, processor) for message in case.messages]
            replies.append(server.ask("/v1/chat/completions", messages=messages, **request))
            served = replies[-1]["usage"]["prompt_tokens"]
            differences.append(abs(served - len(case.prompt)))
            if differences[-1] > LINE_BREAKS * len(ids_among(case.prompt)):
                raise CheckError(
                    f"llama.cpp makes {served:,} tokens of a prompt with an image, and training made "
                    f"{len(case.prompt):,}. {INSTEAD}"
                )
    runner = _trained(conversion.model)
    compared = [_compare(runner, case, reply) for case, reply in zip(cases, replies, strict=True)]
    divergence = fmean(value for divergences, _ in compared for value in divergences)
    if conversion.quantization in check.NEARLY_LOSSLESS and not divergence <= MAX_DIVERGENCE:
        raise CheckError(
            f"llama.cpp sees images otherwise: its KL divergence from the original is {divergence:.2f}, and its "
            f"resizing explains at most {MAX_DIVERGENCE}. {INSTEAD}"
        )
    return {
        "image_prompts": len(cases),
        "image_same_answers": fmean(is_same for _, is_same in compared),
        "image_kl_divergence": divergence,
        "image_token_difference": max(differences),
    }


def _for_a_client(message: Message, processor: ImageProcessor) -> Message:
    marks: list[str] = []
    message = image_parts.split(message, marks)
    pictures = (decoding.decode(image) for image in processor.library.marked_in("".join(marks)))
    for part in message["content"] if marks else ():
        if part["type"] == "image":
            part.update(type="image_url", image_url={"url": decoding.as_url(next(pictures), "PNG")})
    return message


def _trained(model: LoadedModel) -> ModelRunner:
    parameters = structure.parameter_count(load.meta_model(model.base or model.stored.source))
    fits_fp32 = 2 * torch.float32.itemsize * parameters < processes.host_memory()
    machine = Machine([torch.device("cpu")], torch.float32 if fits_fp32 else torch.bfloat16)
    return model.load_runner(machine, ComputeSettings(quantize=model.stored.provenance.get("quantize")))


@torch.no_grad()
def _compare(runner: ModelRunner, case: Case, reply: Reply) -> tuple[list[float], bool]:
    """The divergence at each token of the server's answer, and whether the trained model gives that answer too."""
    positions = reply["choices"][0]["logprobs"]["content"]
    answer = [position["id"] for position in positions]
    ids = np.array(case.prompt + answer)
    with runner.evaluating():
        log_probs = runner.label_logits([Tokens(ids, np.arange(len(ids)) >= len(case.prompt))]).log_softmax(1)
    served = map(llama_server.log_probs_of, positions)
    return list(map(check.divergence, served, log_probs)), log_probs.argmax(1).tolist() == answer
