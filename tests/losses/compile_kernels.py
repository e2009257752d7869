"""Compile, without a GPU, every kernel variant that the launchers can ask for.

    python -m tests.losses.compile_kernels sm_90

Prints one JSON object a variant. The real launchers run, against a driver that only names the
target, so Triton specialises the arguments exactly as it would on that GPU.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from fusedloss import _triton_rows
from fusedloss._rows import CrossEntropy, Divergence, Jump

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# Vocabulary and row stride. Only the first two should need variants of their own.
ROW_LAYOUTS = [(64_000, 64_000), (1025, 1040), (1025, 1025), (1024, 1025), (16, 16), (1, 1)]


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def launch_everything(vocabulary, stride):
    def rows(dtype):
        return torch.empty(2, stride, dtype=dtype)[:, :vocabulary]

    logits = rows(torch.float32)
    labels, keys = torch.empty(2, dtype=torch.int64), torch.empty(2, dtype=torch.int32)
    _triton_rows.sample(logits, 1.0, keys, keys)
    _triton_rows.jump(logits, labels.expand(2, 2).contiguous(), torch.empty(2, 2), Jump(1.0, 1.0))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        gradient = rows(dtype)
        _triton_rows.cross_entropy(logits, labels, CrossEntropy(0.0, None), gradient, 1.0)
        for inputs in (logits, gradient):
            _triton_rows.divergence(inputs, inputs, Divergence(1.0, 1.0, 0.0), gradient, 1.0)


def resources(kernel):
    if "cubin" not in kernel.asm:
        return {"bytes": len(kernel.asm["hsaco"])}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "bytes": len(kernel.asm["cubin"]),
        "vector_loads": "ld.global.v4" in kernel.asm["ptx"],
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
    }


def main(target):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(function, *, grid, warmup, **arguments):
        kernel = run(function, grid=grid, warmup=True, **arguments)
        tensors = (arguments.get(name) for name in ("logits_ptr", "gradient_ptr"))
        compiled[kernel.hash] = {
            "kernel": kernel.name,
            "unit": arguments["UNIT"],
            "dtypes": [str(tensor.dtype) for tensor in tensors if tensor is not None],
            **resources(kernel),
        }

    triton.JITFunction.run = compile_only
    for layout in ROW_LAYOUTS:
        launch_everything(*layout)
    for variant in compiled.values():
        print(json.dumps(variant))


if __name__ == "__main__":
    main(sys.argv[1])
