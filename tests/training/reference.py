"""Distillation written the plain way: fp64, whole logits, every pass, torch's own optimiser.

It shares only the network's forward pass and the source of random numbers with the product.
"""

import math

import torch
from tokenizers import Tokenizer
from torch.func import functional_call
from torch.nn import functional as F

import tokenstream
from fusedloss import guided_sample
from trainer.compute.draws import Draws, normal_rows
from trainer.models.ursa import URSA

ALPHA, C, SHIFT, PAD = 1.0, 5.0, 3.0, 25


def draw(logits, key):
    return guided_sample(logits.detach(), torch.eye(logits.shape[-1]).double(), key=key)


def kl(teacher, student):
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)


class Network:
    """A whole network of its own. With `adapter`, only low-rank additions to it train."""

    def __init__(self, settings, adapter=None, noise=0.0):
        dimo, seed = settings.distill, settings.training.seed
        self.module = URSA.from_pretrained(dimo.teacher_ckpt, dtype=torch.float64)
        self.base = {name: p.detach() for name, p in self.module.named_parameters()}
        self.trained = {name: weight.clone() for name, weight in self.base.items()}
        self.adapter = adapter if dimo.lora_rank else None
        if self.adapter:
            self.scale, self.trained = (dimo.lora_alpha or dimo.lora_rank) / dimo.lora_rank, {}
            for name in filter(lambda name: "_proj" in name, self.base):
                (outputs, inputs), down, up = self.base[name].shape, *self._adapter_names(name)
                initial = normal_rows(
                    seed, down, (dimo.lora_rank, inputs), slice(0, dimo.lora_rank)
                )
                self.trained[down] = initial.double() / math.sqrt(inputs)
                self.trained[up] = torch.zeros(outputs, dimo.lora_rank).double()
        for name, weight in self.trained.items():
            weight += noise * normal_rows(
                seed, f"noise on {name}", weight.shape, slice(0, len(weight))
            )
            weight.requires_grad_()

    def _adapter_names(self, name):
        return [f"{name[:-7]}.adapters.{self.adapter}.{part}" for part in ("down", "up")]

    def weights(self):
        if not self.adapter:
            return self.trained
        weights = dict(self.base)
        for name in filter(lambda name: "_proj" in name, self.base):
            down, up = (self.trained[part] for part in self._adapter_names(name))
            weights[name] = weights[name] + self.scale * up @ down
        return weights

    def __call__(self, ids, codes):
        weights = self.weights()
        backbone = {
            k.removeprefix("model."): w for k, w in weights.items() if k != "lm_head.weight"
        }
        return (
            functional_call(self.module.model, backbone, (ids, codes)) @ weights["lm_head.weight"].T
        )


class Reference:
    def __init__(self, settings):
        self.settings, self.dimo = settings, settings.distill
        self.teacher = Network(settings)
        self.student = Network(settings, "student")
        self.aux = Network(settings, "aux", self.dimo.aux_noise_std)
        self.optimizers = {
            self.student: self._optimizer(self.student, settings.optimizer_student),
            self.aux: self._optimizer(self.aux, settings.optimizer_aux),
        }
        folder = self.dimo.teacher_ckpt
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer/tokenizer.json")
        codebook = torch.load(f"{folder}/scheduler/scheduler_model.pth")["path.emb"].double()
        vectors = codebook / codebook.norm(dim=1, keepdim=True).clamp_min(1e-5)
        self.distance = (vectors[:, None] - vectors).square().sum(-1)
        self.previous = None

    def train(self):
        """The logged losses of each step."""
        training, loader = self.settings.training, self.settings.prompt_dataloader
        stream = tokenstream.Stream(
            self.dimo.prompt_source,
            batch_size=self.dimo.batch_size_per_gpu * training.gradient_accumulation_steps,
            shuffle=loader.shuffle_files or loader.shuffle_buffer > 0,
            seed=training.seed,
            epochs=None,
        )
        steps = range(training.max_train_steps)
        return [self._update(k, list(batch.text)) for k, batch in zip(steps, stream, strict=False)]

    def _update(self, k, texts, first_frames=None):
        d, draws = self.dimo, Draws(self.settings.training.seed, k, range(len(texts)))
        prefix = "" if d.motion_score is None else f"motion={d.motion_score:.1f}, "
        ids = self._encode([prefix + text for text in texts])
        negative = self._encode([d.negative_prompt] * len(texts))
        s = d.teacher_cfg_scale if d.enable_teacher_cfg else 1.0

        def guided(network, codes, scale):
            if network is self.student and d.student_mode == "baked":
                return network(ids, codes)
            return network(negative, codes) + scale * (
                network(ids, codes) - network(negative, codes)
            )

        def shown(codes):
            if first_frames is not None:
                codes[:, 0] = first_frames
            return codes

        grid = (d.num_frames, d.height // 2, d.width // 2)
        x0 = draws.integers("start", 64, *grid)
        if self.previous is not None:
            for i in torch.tensor(draws.uniform("mixing") < d.p_init_mix_ratio).nonzero()[:, 0]:
                kept = torch.tensor(draws.uniform("replacement", *grid)[i] >= d.p_mix_corrupt_frac)
                x0[i][kept] = self.previous[i][kept]
        times = [i / (i + SHIFT * (d.student_steps - i)) for i in range(d.student_steps)]
        scale_at = [s if t < d.teacher_cfg_trunc else 1 for t in times]
        trained = int(draws.uniform("trained step")[0] * d.student_steps)
        for i in range(trained):
            clean = draw(
                guided(self.student, shown(x0), scale_at[i]), draws.key(f"student prediction {i}")
            )
            beta = C * (times[i + 1] / (1 - times[i + 1])) ** ALPHA
            x0 = draw(
                -beta * self.distance[clean], draws.key(f"student noise after step {i}")
            ).view_as(x0)
        z = guided(self.student, shown(x0), scale_at[trained])
        self.previous = sample = draw(z / d.tau, draws.key("generation")).view_as(x0)

        aux_losses = []
        for r in range(d.fake_rounds):
            _, noisy = self._corrupt(sample, draws, f"aux time {r}", f"aux noise {r}")
            noisy = shown(noisy)
            aux_losses.append(F.cross_entropy(self.aux(ids, noisy).flatten(0, 1), sample.flatten()))
            self._step(self.aux, aux_losses[-1], k)

        t, noisy = self._corrupt(sample, draws, "student time", "student noise")
        noisy = shown(noisy)
        warmth = min(1, k / d.teacher_cfg_warmup_steps) if d.teacher_cfg_warmup_steps else 1
        chosen = torch.tensor(draws.uniform("guidance")) < d.teacher_cfg_prob * warmth
        scales = torch.where(chosen & (t < d.teacher_cfg_trunc), s, 1.0).view(-1, 1, 1)
        with torch.no_grad():
            teacher = guided(self.teacher, noisy, scales) / d.tau_kd
            teacher_uncond = self.teacher(negative, noisy) / d.tau_kd
        aux = (self.aux(ids, noisy) / d.tau_kd).detach().requires_grad_()
        reverse = d.lambda_surr if d.use_surrogate_grad else 0.0
        divergence = d.lambda_pg * kl(teacher, aux) + reverse * kl(aux, teacher)
        (g,) = torch.autograd.grad(divergence.sum(), aux)

        late = (t >= d.kd_min_t)[:, None] * d.tau_kd**2
        kd = (late * kl(teacher, guided(self.student, noisy, scales) / d.tau_kd)).mean()
        kd_uncond = (late * kl(teacher_uncond, self.student(negative, noisy) / d.tau_kd)).mean()
        anchors = d.lambda_kd * kd + d.enable_teacher_cfg * d.lambda_kd_uncond * kd_uncond
        norm = self._step(self.student, (z * g).sum(-1).mean() + anchors, k)
        bridge = g.square().sum(-1).mean() / 2 / max(d.lambda_pg + reverse, 1e-30)
        return {
            "loss": (bridge + anchors).item(),
            "loss_aux": torch.stack(aux_losses).mean().item(),
            "student_grad_norm": norm.item(),
        }

    def _encode(self, texts):
        length = self.dimo.max_prompt_length
        rows = [self.tokenizer.encode(text).ids[:length] for text in texts]
        return torch.tensor([[PAD] * (length - len(row)) + row for row in rows])

    def _corrupt(self, clean, draws, time, noise):
        steps = self.dimo.t_curriculum_steps
        gamma = 2 - min(1, draws.step / steps) if steps else 1
        u = 0.999 * (1 - (1 - torch.tensor(draws.uniform(time))) ** gamma)
        t = u / (u + SHIFT * (1 - u))
        beta = (C * (t / (1 - t)) ** ALPHA).view(-1, 1, 1)
        return t, draw(-beta * self.distance[clean.flatten(1)], draws.key(noise)).view_as(clean)

    def _optimizer(self, network, settings):
        options = {name: v for name, v in vars(settings.params).items() if v is not None}
        return getattr(torch.optim, settings.target.split(".")[-1])(
            network.trained.values(), **options
        )

    def _step(self, network, loss, k):
        optimizer, p = self.optimizers[network], self.settings.lr_scheduler.params
        if k < p.warmup_steps:
            a = (k + 1) / p.warmup_steps
            rate = p.lr_max * (a + 0.001 * (1 - a))
        else:
            phase = math.pi * (k - p.warmup_steps) / (p.max_steps - p.warmup_steps)
            rate = p.lr_min + (p.lr_max - p.lr_min) * (1 + math.cos(phase)) / 2
        optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"] / p.lr_max
        optimizer.zero_grad()
        loss.backward()
        limit = self.dimo.grad_clip or math.inf
        norm = torch.nn.utils.clip_grad_norm_(network.trained.values(), limit)
        optimizer.step()
        return norm
