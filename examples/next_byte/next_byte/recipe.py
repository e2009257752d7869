"""The network, its model family, and the recipe that trains it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

import fusedloss
import tokenstream
from next_byte import NextByteSettings
from trainer import api

BYTES, CONTEXT, IGNORED = 256, 8, -100
CONFIG = "next_byte_config.json"


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What `a.b=value` may change when an export is sampled."""

    length: api.Count


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.mixer = nn.Sequential(nn.Linear(CONTEXT * width, width, bias=False), nn.GELU())
        self.head = nn.Linear(width, BYTES, bias=False)

    def hidden(self, labels: Tensor) -> Tensor:
        """Return each position's hidden state, from the bytes before it."""
        before = F.pad(labels.clamp(min=0), (CONTEXT, 0))[:, :-1].unfold(1, CONTEXT, 1)
        return self.mixer(self.embedding(before).flatten(2))

    def forward(self, labels: Tensor, backend: api.Backend) -> Tensor:
        """Return the mean of the captions' losses, which is the same however a batch is split."""
        hidden = self.hidden(labels)
        share = 1 / (len(labels) * (labels != IGNORED).sum(1, keepdim=True))
        # In here, because a sharded weight is whole only during its module's forward.
        return fusedloss.cross_entropy(
            hidden, self.head.weight, labels, token_weight=share, reduction="sum", backend=backend
        )

    def blocks(self) -> Sequence[nn.Module]:
        return [self.mixer]

    def entries(self) -> Sequence[nn.Module]:
        return [self]


@dataclass
class ByteModel(api.Model):
    """The family: how trained weights are sampled, exported, and opened again."""

    weights: dict[str, Tensor]
    # Of a sample with its prompt, in bytes.
    length: int

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        return (folder / CONFIG).is_file()

    @classmethod
    def open(cls, name: str, overrides: dict[str, str], weights: str | None) -> Self:
        folder = api.locate_model(name)
        recorded = json.loads((folder / CONFIG).read_text())
        settings = api.model_settings(ModelSettings, folder / CONFIG, recorded, overrides)
        return cls(load_file(folder / "model.safetensors"), settings.length)

    @torch.no_grad()
    def sample(self, request: api.SampleRequest) -> None:
        network = Network(self.weights["embedding.weight"].shape[1])
        network.load_state_dict(self.weights)
        network.to(device := request.world.device)

        def continued(prompt: str) -> str:
            text = list(prompt.encode())
            while len(text) < self.length:
                last = network.hidden(torch.tensor([[*text, IGNORED]], device=device))[0, -1]
                text.append(int(network.head(last).argmax()))
            return bytes(text).decode(errors="replace").removeprefix(prompt)

        api.write_completions(
            request, lambda batch: (continued(request.prompts[n]) for n in batch.places)
        )

    def export(self, folder: Path) -> None:
        save_file(self.weights, folder / "model.safetensors")
        (folder / CONFIG).write_text(json.dumps({"length": self.length}))


class NextByte(api.Recipe[NextByteSettings]):
    def __init__(self, settings: NextByteSettings, world: api.World) -> None:
        self.settings, own = settings, settings.next_byte
        self.stream = api.training_stream(
            own.data, settings.dataloader, settings, world, own.batch_size_per_gpu
        )
        # Bytes and captions so far, on all ranks. Samples are as long as the average caption.
        self.seen = torch.zeros(2, dtype=torch.int64)

    def build(self, engine: api.Engine) -> None:
        settings = self.settings
        with torch.device("meta"):
            network = Network(settings.next_byte.width)

        def initial_rows(name: str, rows: slice) -> Tensor:
            shape = network.get_parameter(name).shape
            return api.normal_rows(settings.training.seed, name, shape, rows) / shape[1] ** 0.5

        self.engine, self.network = engine, engine.place(network, initial_rows)
        schedule = engine.schedule(settings.lr_scheduler)
        self.learner = engine.add_learner("model", network, settings.optimizer, schedule, 1.0)

    def update(self, completed: int, batch: tokenstream.Batch) -> None:
        engine, settings = self.engine, self.settings
        for micro in engine.micro_batches(completed, settings.next_byte.batch_size_per_gpu):
            captions = [torch.tensor(list(text.encode())) for text in batch.text[micro.rows]]
            labels = nn.utils.rnn.pad_sequence(captions, batch_first=True, padding_value=IGNORED)
            loss = self.network(labels.to(engine.world.device), settings.training.loss_backend)
            self.learner.backward(loss)
            engine.meter.record("loss", loss)
            engine.meter.count(tokens=sum(map(len, captions)), passes=len(captions))
        self.learner.step(completed)
        size = sum(len(text.encode()) for text in batch.text)
        self.seen += engine.world.sum(torch.tensor([size, len(batch.text)]))

    def state(self) -> api.State:
        return api.State(tensors={"seen": self.seen})

    def restore(self, saved: api.Checkpoint) -> None:
        self.seen = saved.read("seen")

    @classmethod
    def model(cls, run: api.SavedRun[NextByteSettings]) -> ByteModel:
        saved = run.weights("model")
        size, captions = run.checkpoint.within("recipe").read("seen").tolist()
        return ByteModel({name: saved.read(name) for name in saved.names()}, size // captions)

    @classmethod
    def workload(cls, settings: NextByteSettings, cluster: api.Cluster) -> api.Workload:
        """Size a step, for captions of a hundred bytes."""
        own, training = settings.next_byte, settings.training
        with torch.device("meta"):
            network = Network(own.width)
        size = api.network_size("model", network, settings.optimizer, training.ema_decay > 0)
        captions = own.batch_size_per_gpu * training.gradient_accumulation_steps
        return api.Workload(
            networks=[size],
            forward_passes=captions,
            backward_passes=captions,
            flops=6 * size.trained * 100 * captions,
        )
