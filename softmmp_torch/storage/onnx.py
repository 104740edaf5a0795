"""A fitted model as one module from its input to its answer, and as an ONNX file that is
checked."""

import copy
import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from softmmp_torch.checks import first_line, require
from softmmp_torch.decisions.chain import Answer, Chain, RejectRule
from softmmp_torch.devices import default_torch_state
from softmmp_torch.maps.scaling import Scaling
from softmmp_torch.storage.archive import replacing

OUTPUTS = "label", "probabilities", "confidence"
ERROR_RATES = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2
TOLERANCE = 1e-3
CHECKED_SAMPLES = 256
MAX_BYTES = 2**31 - 2**27
"""The most bytes of tensors. A file can hold 2 GiB, the graph itself included."""
Rules = dict[str, RejectRule]


@dataclass(frozen=True)
class ExportReport:
    """How the exported file compared with the model in onnxruntime."""

    samples: int
    largest_difference: float
    size: int
    """The file's size in bytes."""
    input_type: str = "float32"
    outputs: tuple[str, ...] = OUTPUTS
    training_rows: int = 0
    """At least so many training rows can be recovered from the file."""


class ExportedModel(nn.Module):
    """From the input to the class's number, the probabilities and the confidence, all computed in
    float32.

    An input in float64 is centred first, so that it loses no digit that matters. Each of `rules`
    adds the output of its name.
    """

    middles: Tensor | None

    def __init__(self, encoder: nn.Module, chain: Chain, rules: Rules, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = encoder
        self.chain = copy.deepcopy(chain)
        scaling = chain.map.scaling
        self.rules = rules
        middles = scaling.origin
        self.register_buffer("middles", middles if dtype == torch.float64 else None)
        for each in self.chain.modules() if self.middles is not None else ():
            if isinstance(each, Scaling):
                each.middles = each.middles - middles
        self.eval()

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        # A traced graph cannot work on no samples. So each batch gets one more, whose answers are
        # dropped.
        samples = input.shape[0]
        filler = input.new_zeros(1, *input.shape[1:])
        return tuple(output[:samples] for output in self._answers(torch.cat([input, filler])))

    def _answers(self, input: Tensor) -> tuple[Tensor, ...]:
        features = self.encoder(input)
        answer = self.chain((features if self.middles is None else features - self.middles).float())
        judged = _judgements(self.chain, answer, self.rules)
        return answer.label, answer.probabilities.float(), answer.confidence.float(), *judged


@default_torch_state()
@torch.no_grad()
def to_module(model: Any, rules: Rules) -> tuple[ExportedModel, Tensor, Answer]:
    """The model as a module; some inputs, in float32 if that can carry them; and the model's
    answers to their exact values."""
    graph = model.encoder_.graph()
    chain = model.chain_
    size = sum(
        tensor.nbytes for part in (graph.module, chain) for tensor in part.state_dict().values()
    )
    if size > MAX_BYTES:
        raise ValueError(
            f"The graph would take {size / 2**30:.1f} GiB, and an ONNX file holds at most 2."
        )
    inputs, features = graph.sample(
        chain.typical_features(CHECKED_SAMPLES, torch.Generator().manual_seed(0))
    )
    wanted = chain.placed_like(features)(features)
    narrow = ExportedModel(graph.module, chain, rules, torch.float32)
    if (
        inputs.dtype == torch.float32
        or _difference(narrow(inputs.float()), wanted) <= TOLERANCE / 2
    ):
        return narrow, inputs.float(), wanted
    return ExportedModel(graph.module, chain, rules, torch.float64), inputs, wanted


@default_torch_state()
def export(model: Any, path: Path, rules: Rules) -> ExportReport:
    for name in "onnx", "onnxscript", "onnxruntime":
        runtime = require(name, "Export", 'pip install ".[onnx]"')
    graph = model.encoder_.graph()
    module, inputs, wanted = to_module(model, rules)
    program = _trace(module, inputs, {0: "batch"} | graph.free_axes)
    metadata = {
        "labels": model.classes_.tolist(),
        "thresholds": _thresholds(model),
    } | graph.description
    for key, value in metadata.items():
        program.model.metadata_props[key] = json.dumps(value, default=str)  # Labels may be dates.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # The exporter's stack traces, with this machine's paths.
        for value in (each for each in node.outputs if not each.is_graph_output()):
            value.shape = value.type = (
                None  # A runtime infers them, and they are most of a small file.
            )
    content = program.model_proto.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    answers = [session.run(None, {"input": inputs[:size].numpy()}) for size in (1, len(inputs))]
    if not (largest := float(np.max([_difference(got, wanted) for got in answers]))) <= TOLERANCE:
        raise ValueError(
            f"The graph's answers differ from the model's by {largest:.2g}, "
            f"so {path} was not written."
        )
    if not all(_judges_alike(got[len(OUTPUTS) :], model.chain_, wanted, rules) for got in answers):
        raise ValueError(
            f"The graph rejects other inputs than the model does, so {path} was not written."
        )
    with replacing(path) as file:
        file.write(content)
    kind = str(inputs.numpy().dtype)
    outputs = (*OUTPUTS, *rules)
    return ExportReport(len(inputs), largest, len(content), kind, outputs, model.recoverable_rows_)


def _judgements(chain: Chain, answer: Answer, rules: Rules) -> list[Tensor]:
    """For each rule, the sets if it has any, and else the reasons."""
    judged = (chain.judge(answer, rule) for rule in rules.values())
    return [reason if sets is None else sets for reason, sets in judged]


def _judges_alike(got: Sequence[np.ndarray], chain: Chain, wanted: Answer, rules: Rules) -> bool:
    """Whether the reasons and the sets are the model's. Very near a threshold, either side will
    do."""
    nudged = (
        wanted._replace(
            confidence=wanted.confidence * factor, familiarity=wanted.familiarity * factor
        )
        for factor in (1 - TOLERANCE, 1, 1 + TOLERANCE)
    )
    allowed = zip(*(_judgements(chain, answer, rules) for answer in nudged), strict=True)
    pairs = zip(got, allowed, strict=True)
    return all((np.stack(theirs)[:, : len(mine)] == mine).any(0).all() for mine, theirs in pairs)


def _difference(got: Sequence[Any], wanted: Answer) -> float:
    """The largest difference in the probabilities and the confidence. The label follows from
    those."""
    pairs = zip(got[1:3], wanted[1:3], strict=True)
    largest = [
        np.abs(np.asarray(mine) - theirs[: len(mine)].numpy()).max() for mine, theirs in pairs
    ]
    return float(np.max(largest))


def _trace(whole: ExportedModel, inputs: Tensor, free_axes: dict[int, Any]) -> Any:
    levels = {
        log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))
    }
    for chatter in levels:
        chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            names: dict[str, Any] = {
                "input_names": ["input"],
                "output_names": [*OUTPUTS, *whole.rules],
            }
            options: dict[str, Any] = {
                "dynamic_shapes": (free_axes,),
                "opset_version": 20,
                "verbose": False,
            }
            return torch.onnx.export(whole, (inputs[:7].clone(),), **names, **options)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise ValueError(f"torch.onnx cannot export this model: {cause}") from error
    finally:
        for chatter, level in levels.items():
            chatter.setLevel(level)


def _thresholds(model: Any) -> dict[str, float]:
    """The reject thresholds by the allowed error rate, for the rates that are within reach."""
    thresholds = {}
    for rate in ERROR_RATES:
        with suppress(ValueError, UserWarning), warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "Hardly any input")
            thresholds[str(rate)] = model.reject_threshold(rate)
    return thresholds
