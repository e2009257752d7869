"""Read and write a model's weights, in one file or in shards."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from trainer.errors import UserError
from trainer.io.files import read_json, write_json

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
PICKLED_FILE = "diffusion_pytorch_model.bin"
TRANSFORMERS_FILE = "model.safetensors"
SHARD_BYTES = 4 * 10**9
_HASHING_THREADS = 8
PICKLE_SUFFIXES = (".bin", ".pt", ".pth")

M = TypeVar("M", bound=nn.Module)


class StoredWeights:
    """Weights in safetensors or a `torch.save` file. The default file names are diffusers'."""

    def __init__(self, folder: Path, file_name: str | None = None) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        self._pickled: dict[str, torch.Tensor] = {}
        file_name = file_name or _diffusers_name(folder)
        if file_name.endswith(PICKLE_SUFFIXES):
            self._pickled = _state_dict(folder / file_name)
            self.files = dict.fromkeys(self._pickled, folder / file_name)
            self.shapes = {name: list(tensor.shape) for name, tensor in self._pickled.items()}
            return
        for path in _weight_files(folder, file_name):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    self.files[name] = path
                    self.shapes[name] = file.get_slice(name).get_shape()

    def check(self, network: nn.Module, ignoring: tuple[str, ...] = ()) -> None:
        """Raise unless the stored names and shapes are the network's, ignored prefixes aside."""
        expected = {name: list(weight.shape) for name, weight in network.named_parameters()}
        for name in sorted(expected.keys() | self.shapes.keys()):
            if not name.startswith(ignoring):
                self.expect(name, expected.get(name, "absent"))

    def expect(self, name: str, shape: object) -> None:
        if (stored := self.shapes.get(name, "absent")) != shape:
            raise UserError(
                f"{self.folder}: {name} is {stored} in the weights, "
                f"but {shape} in the network that config.json describes."
            )

    def read(self, name: str, rows: slice = slice(None), checked: bool = True) -> torch.Tensor:
        """Read some rows of a tensor. If `checked`, refuse NaN and infinity in those rows."""
        path, shape = self.files[name], self.shapes[name]
        if (whole := self._pickled.get(name)) is not None:
            # A copy, since tensors of one file may share their memory.
            tensor = (whole[rows] if shape else whole).clone(memory_format=torch.contiguous_format)
        else:
            with _opened(path) as file:
                tensor = file.get_slice(name)[rows] if shape else file.get_tensor(name)
        return finite(tensor, path, name) if checked else tensor

    def check_finite(self) -> None:
        """Refuse NaN and infinity in any tensor, before a library loads them unchecked."""
        for name in self.shapes:
            self.read(name)

    def fingerprint(self, edge: int = 8) -> str:
        """Hash the first and last `edge` rows of every tensor."""
        digest = hashlib.sha256()
        for name, shape in sorted(self.shapes.items()):
            digest.update(f"{name}{shape}".encode())
            length = shape[0] if shape else 1
            for rows in (slice(0, edge), slice(max(0, length - edge), length)):
                digest.update(self.read(name, rows, checked=False).float().numpy().tobytes())
        return digest.hexdigest()

    def tensor_digests(self) -> dict[str, str]:
        """Hash every byte of each tensor. This reads all of the files."""

        def digest_of(name: str) -> str:
            return tensor_digest(self.read(name, checked=False))

        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            return dict(zip(self.shapes, threads.map(digest_of, self.shapes), strict=True))


def tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def finite(tensor: torch.Tensor, path: Path, name: str) -> torch.Tensor:
    """Return the tensor, unless it holds NaN or infinity."""
    if tensor.is_floating_point() and tensor.numel():
        # The extremes take one pass and no memory, but have no kernel for 8-bit types.
        extremes = (tensor if tensor.itemsize > 1 else tensor.float()).aminmax()
        if not torch.stack(extremes).isfinite().all():
            raise UserError(f"{path}: {name} holds NaN or infinity, so the model cannot be used.")
    return tensor


def unpickle(path: Path, also: Sequence[type] = ()) -> object:
    """Load a `torch.save` file that holds only tensors, plain containers and the classes `also`."""
    try:
        with torch.serialization.safe_globals(list(also)):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception:  # Damaged bytes can make the unpickler raise anything.
        raise UserError(
            f"{path} is damaged, older than PyTorch 1.6, or holds more than tensors; "
            "such a file is never run."
        ) from None


def materialize(
    network: M, read: Callable[[str], torch.Tensor], device: torch.device | str, dtype: torch.dtype
) -> M:
    """Load the weights of a network that was built on the meta device, unsharded."""
    weights = {
        name: read(name).to(device, dtype, copy=True) for name, _ in network.named_parameters()
    }
    network.load_state_dict(weights, assign=True)
    return network


def write_safetensors(path: Path, weights: dict[str, torch.Tensor]) -> None:
    try:
        save_file(weights, path, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"{path} cannot be written: {error}.") from None


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Write weights as transformers lays them out, holding only one shard of them at a time."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    total = 0

    def write_held() -> None:
        write_safetensors(folder / f"shard-{len(shards)}", held)
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(part.nbytes for part in held.values()) + tensor.nbytes > SHARD_BYTES:
            write_held()
        held[name] = tensor.contiguous()
        total += tensor.nbytes
    write_held()
    if len(shards) == 1:
        (folder / "shard-0").rename(folder / TRANSFORMERS_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file_name = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"shard-{number}").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(folder / f"{TRANSFORMERS_FILE}.index.json", index)


def _diffusers_name(folder: Path) -> str:
    has_safetensors = (folder / WEIGHTS_FILE).exists() or (folder / INDEX_FILE).exists()
    return WEIGHTS_FILE if has_safetensors or not (folder / PICKLED_FILE).exists() else PICKLED_FILE


def _state_dict(path: Path) -> dict[str, torch.Tensor]:
    content = unpickle(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a state dict.")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise UserError(
                f"{path} is not a flat state dict: {name!r} is a {type(value).__name__}."
            )
    return {name: tensor.detach() for name, tensor in content.items()}


def _weight_files(folder: Path, file_name: str) -> list[Path]:
    if (folder / file_name).exists():
        return [folder / file_name]
    index = folder / f"{file_name}.index.json"
    if not index.exists():
        raise UserError(f"{folder} has neither {file_name} nor {index.name}.")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, Mapping):
        raise UserError(f"{index} has no weight_map.")
    return sorted({folder / Path(str(name)).name for name in shards.values()})


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} is not readable as safetensors ({error}). Was its download complete?"
        ) from None
