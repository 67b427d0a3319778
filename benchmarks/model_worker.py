"""One contender of `models.py`: a model, its batch and its compiler, in a process of their own."""

import argparse
import os
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from torch._subclasses import FakeTensorMode

from nautilus import backend

BATCHES = {"gpt2": 8, "resnet50": 64}
TOKENS, PIXELS, TRAINING_STEPS = 1024, 224, 20
RESIDUAL_GAIN = 0.05
COMPARED = 101  # every so many results


class Workload:
    """A model and a batch, the same in every process. bfloat16 means autocast, with float32 weights."""

    def __init__(self, name: str, mode: str, dtype: str, contender: str, given: argparse.Namespace) -> None:
        self.device, self.trains, self.dtype = given.device, mode == "training", dtype
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model, self.input, self.labels = MODELS[name](given.batch or BATCHES[name])
        self.model.train(self.trains)
        if dtype == "float64":
            self.model.double()
            self.input = self.input.to(self.model.dtype) if self.input.is_floating_point() else self.input
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=self.device == "cuda")
        self.function = self._forward
        if contender == "inductor":
            self.function = torch.compile(self._forward, fullgraph=True)
        elif contender == "nautilus":
            options = {"trials": given.trials, "emulate": self.device == "cpu"}
            self.function = torch.compile(
                self._forward, fullgraph=True, backend=backend.compile_graph, options=options
            )

    def _forward(self, batch: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.model(batch).logits
        if not self.trains:
            return logits
        exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return torch.nn.functional.cross_entropy(exact.flatten(0, -2), labels.flatten())

    def step(self) -> torch.Tensor:
        """The logits; or the loss, after a backward pass."""
        self.model.zero_grad()
        with torch.set_grad_enabled(self.trains):
            with torch.autocast(self.device, torch.bfloat16, self.dtype == "bfloat16"):
                result = self.function(self.input, self.labels)
            if self.trains:
                result.backward()
        return result.detach()

    def results(self) -> torch.Tensor:
        """Of the logits, or of all the gradients."""
        logits = self.step()
        results = torch.cat([x.grad.flatten() for x in self.model.parameters()]) if self.trains else logits
        return results.flatten()[::COMPARED].double().cpu()

    def seconds(self, steps: int) -> float:
        wait = torch.cuda.synchronize if self.device == "cuda" else torch.cpu.synchronize
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        wait()
        return (time.perf_counter() - start) / steps

    def peak_bytes(self) -> int:
        self.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated()

    def losses(self) -> list[float]:
        losses = []
        for _ in range(TRAINING_STEPS):
            losses.append(self.step().item())
            self.optimizer.step()
        return losses


def gpt2(batch: int) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    tokens = torch.randint(config.vocab_size, (batch, TOKENS + 1))
    return transformers.GPT2LMHeadModel(config), tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def resnet50(batch: int) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    # With residual branches at full strength, bfloat16 gives other gradients than float64 altogether.
    for block in (x for stage in model.resnet.encoder.stages for x in stage.layers):
        torch.nn.init.constant_(block.layer[-1].normalization.weight, RESIDUAL_GAIN)
    images = torch.randn(batch, 3, PIXELS, PIXELS).contiguous(memory_format=torch.channels_last)
    for weight in (x for x in model.parameters() if x.ndim == 4):
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return model, images, torch.randint(1000, (batch,))


MODELS = {"gpt2": gpt2, "resnet50": resnet50}


class Contender:
    def __init__(self, caches: Path) -> None:
        for variable in "NAUTILUS_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
            os.environ[variable] = str(caches / variable.lower())

    def start(self, name: str, mode: str, dtype: str, contender: str, given: argparse.Namespace) -> dict:
        """The first step, with whatever compiling it needs."""
        with FakeTensorMode(allow_non_fake_inputs=True) if given.device == "cpu" else nullcontext():
            self.workload = Workload(name, mode, dtype, contender, given)
            before = sum(os.times()[:4])  # with the child processes'
            seconds = self.workload.seconds(1)
        return {
            "seconds": seconds,
            "processor": sum(os.times()[:4]) - before,
            "report": repr(backend.report()),
        }

    def ask(self, method: str, *arguments: object) -> object:
        return getattr(self.workload, method)(*arguments)
