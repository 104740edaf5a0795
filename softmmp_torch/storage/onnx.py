"""A fitted model as one module from its input to its answer, and as an ONNX file that is checked."""

import copy
import json
import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.chain import Chain
from softmmp_torch.checks import require
from softmmp_torch.devices import default_torch_state
from softmmp_torch.files import replacing

OUTPUTS = "label", "probabilities", "confidence"
ERROR_RATES = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2
TOLERANCE = 1e-3
CHECKED_SAMPLES = 64


@dataclass(frozen=True)
class ExportReport:
    """How the exported file compared with the model in onnxruntime."""

    samples: int
    largest_difference: float
    size: int
    """In bytes."""


class ExportedModel(nn.Module):
    """From a float32 input to the class's number, the probabilities and the confidence."""

    def __init__(self, encoder: nn.Module, chain: Chain) -> None:
        super().__init__()
        self.encoder, self.chain = encoder, copy.deepcopy(chain)
        self.eval()

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        label, probabilities, confidence, _ = self.chain(self.encoder(input))
        return label, probabilities.float(), confidence.float()


@default_torch_state()
def export(model: Any, path: Path) -> ExportReport:
    runtime = [
        require(name, "Export", 'pip install ".[onnx]"') for name in ("onnx", "onnxscript", "onnxruntime")
    ][-1]
    graph = model.encoder_.graph()
    inputs, same = graph.sample(_plausible_features(model.chain_))
    program = _trace(
        ExportedModel(graph.module, model.chain_), inputs, {0: torch.export.Dim("batch")} | graph.free_axes
    )
    metadata = {"labels": model.classes_.tolist(), "thresholds": _thresholds(model)} | graph.description
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # The exporter's stack traces, with this machine's paths.
    content = program.model_proto.SerializeToString()

    session, wanted = (
        runtime.InferenceSession(content, providers=["CPUExecutionProvider"]),
        model.assess(same),
    )
    differences = [
        np.abs(got - expected[:size]).max()
        for size in (1, len(inputs))
        for got, expected in zip(
            session.run(OUTPUTS[1:], {"input": inputs[:size].numpy()}), wanted, strict=True
        )
    ]
    if not (largest := float(np.max(differences))) <= TOLERANCE:
        raise ValueError(
            f"The graph's answers differ from the model's by {largest:.2g}, so {path} was not written."
        )
    with replacing(path) as file:
        file.write(content)
    return ExportReport(len(inputs), largest, len(content))


def _trace(whole: ExportedModel, inputs: Tensor, free_axes: dict[int, Any]) -> Any:
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for chatter in levels:
        chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            names: dict[str, Any] = {"input_names": ["input"], "output_names": OUTPUTS}
            return torch.onnx.export(
                whole,
                (inputs[:7].clone(),),
                **names,
                dynamic_shapes=(free_axes,),
                opset_version=20,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(
            f"torch.onnx cannot export this model: {str(error.__cause__ or error).splitlines()[0]}"
        ) from error
    finally:
        for chatter, level in levels.items():
            chatter.setLevel(level)


def _plausible_features(chain: Chain) -> Tensor:
    scaling, scaled = (
        chain.map.scaling,
        chain.typical_features(CHECKED_SAMPLES, torch.Generator().manual_seed(0)),
    )
    return (scaled * scaling.widths.nan_to_num(posinf=0) + scaling.middles).float()


def _thresholds(model: Any) -> dict[str, float]:
    """By the allowed error rate, for those that are within reach."""
    thresholds = {}
    for rate in ERROR_RATES:
        with suppress(ValueError, UserWarning), warnings.catch_warnings(action="error"):
            thresholds[str(rate)] = model.reject_threshold(rate)
    return thresholds
