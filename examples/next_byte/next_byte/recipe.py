"""The network, and what the engine calls."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

import fusedloss
import tokenstream
from next_byte import NextByteSettings
from trainer import api

BYTES, CONTEXT, IGNORED = 256, 8, -100


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.mixer = nn.Sequential(nn.Linear(CONTEXT * width, width, bias=False), nn.GELU())
        self.head = nn.Linear(width, BYTES, bias=False)

    def hidden(self, labels: Tensor) -> Tensor:
        """At each position, from the bytes before it."""
        before = F.pad(labels.clamp(min=0), (CONTEXT, 0))[:, :-1].unfold(1, CONTEXT, 1)
        return self.mixer(self.embedding(before).flatten(2))

    def forward(self, labels: Tensor, backend: api.Backend) -> Tensor:
        """The mean of the captions' own losses, so it is the same however a batch is split."""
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
        size = sum(len(text.encode()) for text in batch.text)
        self.seen += engine.world.sum(torch.tensor([size, len(batch.text)]))

    def state(self) -> api.State:
        return api.State(tensors={"seen": self.seen})

    def restore(self, saved: api.Checkpoint) -> None:
        self.seen = saved.read("seen")

    @classmethod
    def write_final(cls, run: api.SavedRun[NextByteSettings], folder: Path) -> None:
        saved = run.weights("model")
        save_file({name: saved.read(name) for name in saved.names()}, folder / "model.safetensors")

    @classmethod
    @torch.no_grad()
    def sample(cls, run: api.SavedRun[NextByteSettings], request: api.SampleRequest) -> None:
        request.refuse_all_but()
        network, saved = Network(run.settings.next_byte.width), run.weights("model")
        network.load_state_dict({name: saved.read(name) for name in saved.names()})
        size, captions = run.checkpoint.within("recipe").read("seen").tolist()

        def continued(prompt: str) -> str:
            text = list(prompt.encode())
            while len(text) < size / captions:
                last = network.hidden(torch.tensor([[*text, IGNORED]]))[0, -1]
                text.append(int(network.head(last).argmax()))
            return bytes(text).decode(errors="replace").removeprefix(prompt)

        api.write_completions(request.output, request.prompts, map(continued, request.prompts))

    @classmethod
    def workload(cls, settings: NextByteSettings, cluster: api.Cluster) -> api.Workload:
        """For captions of a hundred bytes."""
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
