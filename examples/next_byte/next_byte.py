"""A whole recipe in one file: predict each byte of a caption from the few before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

import fusedloss
import tokenstream
from trainer import api

BYTES, CONTEXT, IGNORED = 256, 8, -100


@dataclass(frozen=True, kw_only=True)
class OwnSettings:
    data: api.DataSource
    batch_size_per_gpu: api.Count = 16
    # A resume may not change what is Fixed.
    width: api.Fixed[api.Count] = 64


@dataclass(frozen=True, kw_only=True)
class NextByteSettings(api.Settings):
    next_byte: OwnSettings
    optimizer: api.OptimizerSettings
    lr_scheduler: api.ScheduleSettings
    dataloader: api.LoaderSettings


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.mixer = nn.Sequential(nn.Linear(CONTEXT * width, width, bias=False), nn.GELU())
        self.head = nn.Linear(width, BYTES, bias=False)

    def forward(self, labels: Tensor, backend: api.Backend) -> Tensor:
        """The mean of the captions' own losses, so it is the same however a batch is split."""
        before = F.pad(labels.clamp(min=0), (CONTEXT, 0))[:, :-1].unfold(1, CONTEXT, 1)
        hidden = self.mixer(self.embedding(before).flatten(2))
        share = 1 / (len(labels) * (labels != IGNORED).sum(1, keepdim=True))
        # In here, because a sharded weight is whole only during its module's forward.
        return fusedloss.cross_entropy(
            hidden, self.head.weight, labels, token_weight=share, reduction="sum", backend=backend
        )

    def blocks(self) -> Sequence[nn.Module]:
        return [self.mixer]

    def entries(self) -> Sequence[nn.Module]:
        return [self]


class NextByte(api.Recipe[NextByteSettings]):
    settings_type = NextByteSettings

    def __init__(self, settings: NextByteSettings, world: api.World) -> None:
        self.settings, own = settings, settings.next_byte
        self.stream = api.training_stream(
            own.data, settings.dataloader, settings, world, own.batch_size_per_gpu
        )

    def build(self, engine: api.Engine) -> None:
        settings = self.settings
        with torch.device("meta"):
            network = Network(settings.next_byte.width)

        def initial_rows(name: str, rows: slice) -> Tensor:
            shape = network.get_parameter(name).shape
            return api.normal_rows(settings.training.seed, name, shape, rows) / shape[1] ** 0.5

        self.engine, self.network = engine, engine.place(network, initial_rows)
        self.learner = engine.add_learner(
            api.LearnerSpec(
                name="model",
                network=network,
                parameters=dict(network.named_parameters()),
                optimizer=settings.optimizer,
                schedule=engine.schedule(settings.lr_scheduler),
                max_grad_norm=1.0,
                ema_decay=settings.training.ema_decay,
            )
        )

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

    @classmethod
    def write_final(cls, run: api.SavedRun[NextByteSettings], folder: Path) -> None:
        saved = run.weights("model")
        save_file({name: saved.read(name) for name in saved.names()}, folder / "model.safetensors")
