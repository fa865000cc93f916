"""Compiles every configuration that the Triton back end launches, for GPUs that are not here.

    python tests/gpu/compile_triton.py 80,90 [DTYPE...]

It records the launches that a sweep of dtypes and shapes asks for, specialises them as Triton's
own launcher would, prints one line of JSON for each, and fails on a spill, too much shared memory
or a product without tensor cores or 16-byte loads. It needs no driver, but must not be
interpreted.
"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from privkernels.ops._gpu import triton_launch
from privkernels.ops.cka import triton as cka
from privkernels.ops.clipping import triton as clipping
from privkernels.ops.club import triton as club
from privkernels.ops.cmi import triton as cmi
from privkernels.ops.layers import ConvGeometry, Weights
from privkernels.ops.layers import triton as layers
from privkernels.ops.noise import example_key
from privkernels.ops.plausibility import triton as plausibility

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # the first is the least of any GPU from sm_80 on


def sweep(dtype, batch):
    def new(*shape):
        return torch.zeros(shape, dtype=dtype)

    rows, wide = new(batch, 4096), torch.promote_types(dtype, torch.float32)
    clipping.clip_and_noise([rows], 1.0, 1.0, example_key(), [new(4096)])
    clipping.weighted_sums([rows], torch.ones(batch).double(), [new(4096).to(wide)])
    clipping.streaming.add_noise([rows], 1.0, 1.0, example_key())
    plausibility.log_ratios([rows[0].to(wide)], [rows[0]], [rows], 1.0, torch.zeros(batch).double())
    for counting in ("simple", "bins"):
        plausibility.count_similar(torch.zeros(batch).double(), 1.0, counting, 0.5)
    plausibility.pairwise_sqdist(rows, rows, torch.zeros(batch, batch).double())
    # Every tile: Gram matrices of each size, then gradients of each, with an odd width among them.
    shapes = [(1, 256, 256), (64, 256, 256), (128, 1024, 1024), (256, 256, 8), (256, 64, 64)]
    shapes += [(1, 256, 8), (256, 257, 256)]
    pairs = [(new(batch, tokens, p), new(batch, tokens, d)) for tokens, p, d in shapes]
    layers.outer_sq_norms(pairs)
    layers.ghost_sq_norm(*pairs[1])
    layers.outer_sums(pairs, Weights(torch.ones(batch), None))
    layers.outer_grads(*pairs[-1])
    layers.token_sums(pairs[-1])
    layers.segment_sq_norms(rows, rows, torch.tensor([0, batch]))
    for width in (8, 256):
        layers.segment_grads(rows, new(batch, width), torch.tensor([0, batch]))
    x = new(batch, 64, 64)
    layers.embedding_sq_norm(torch.zeros(batch, 64).long(), x)
    geometry = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 1)
    for channels, side in [(64, 8), (16, 16)]:
        image = new(batch, channels, side, side)
        layers.conv_sq_norm(image, image, geometry)
    layers.conv_grads(image, image, geometry)
    layers.conv_grads(image, image, geometry._replace(groups=16))
    for tokens in (x, new(batch, 64, 768), new(batch, 64, 4096), new(batch, 2, 8192)):
        layers.layer_norm_grads(tokens, tokens, 1e-5, True)
    layers.group_norm_grads(x, x, 16, 1e-5)
    club.covariance(rows, rows)
    club.centred(rows, torch.ones(()).double(), rows)
    club.label_covariance(rows, labels := torch.zeros(batch).long())
    for bandwidth in (None, 1.0):
        compared = [new(128, 256)]
        cka.gradients(
            compared, [0], *cka.compare(compared, 1, bandwidth, True), bandwidth, new(128 * 256)
        )
    for classes, powers, given in [
        (100, 50, False),
        (100, 50, True),
        (2, 50, False),
        (10, 1, False),
    ]:
        centroids = new(classes, powers, classes) if given else None
        cmi.evaluate(new(batch, classes), labels, torch.ones(powers), centroids, 25.0, True)


def ones(dtype, batch):
    """Triton turns an argument of 1 into a constant, which the interpreter does not."""
    x, labels = torch.zeros(batch, 1, 1, dtype=dtype), torch.zeros(batch).long()
    rows, geometry = x[:, 0], ConvGeometry((1,), (1,), (0,), (1,), 1)
    plausibility.pairwise_sqdist(rows, rows, torch.zeros(batch, batch).double())
    layers.embedding_sq_norm(labels[:, None], x)
    layers.conv_sq_norm(x, x, geometry)
    layers.conv_sq_norm(x.expand(-1, 2, -1), x, geometry)
    layers.layer_norm_grads(x, x, 0.0, True)
    layers.group_norm_grads(x, x, 1, 1e-5)
    club.covariance(rows, rows)
    club.centred(rows, torch.ones(()).double(), rows)
    club.label_covariance(rows, labels)
    cka.gradients([rows], [0], *cka.compare([rows], 1, None, False), None, rows)
    cmi.evaluate(rows, labels, torch.ones(1), None, 25.0, True)


def launches(target, dtypes, batch, sweep=sweep):
    backend, found = make_backend(target), {}

    def record(kernel, grid, args, options):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, rest = bind(*args, **options)
        parsed, *source = kernel._pack_args(backend, options, bound, specialisation, rest)
        found[kernel.__name__, str(specialisation), str(options)] = (
            ASTSource(kernel, *source),
            parsed,
        )

    triton_launch.start = record
    triton_launch.shared_bytes = lambda device: SHARED_BYTES[target.arch]
    for dtype in dtypes:
        sweep(dtype, batch)
    return found


def load_bytes(ptx):
    """The widths of the loads from global memory."""
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)[,;]", ptx)
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return {int(size, 0) for size in copies} | {int(n or 1) * int(bits) // 8 for n, bits in loads}


def describe(target, name, source, options):
    kernel = triton.compile(source, target=target, options=vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "kernel": name,
        "arch": target.arch,
        "first_argument": next(iter(source.signature.values())),
        "constants": str([value for value in source.constants.values() if value != 1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "load_bytes": sorted(load_bytes(kernel.asm["ptx"])),
    }


def faults(row):
    multiplies = row["kernel"].endswith("_tiles")
    streams = row["kernel"] in ("_row_sums", "_noised_sums")
    return (
        row["spilled_bytes"]
        or row["shared_bytes"] > SHARED_BYTES[row["arch"]]
        or row["tensor_cores"] != (multiplies or row["kernel"] == "_mixes")
        or ((multiplies or streams) and 16 not in row["load_bytes"])
    )


def main(architectures, dtypes):
    rows = []
    for target in [GPUTarget("cuda", arch, 32) for arch in architectures]:
        found = launches(target, dtypes, 3)
        for batch in (1, 16):
            assert launches(target, dtypes, batch).keys() == found.keys(), (
                "a new batch size recompiles"
            )
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(describe, target, key[0], *parts) for key, parts in found.items()]
            for job in jobs:
                rows.append(job.result())
                print(json.dumps(rows[-1]), flush=True)
    if torch.float16 in dtypes:  # one dtype and one GPU show that these compile
        for key, parts in launches(target, [torch.float16], 3, ones).items():
            describe(target, key[0], *parts)
    bad = [row for row in rows if faults(row)]
    sys.exit(f"{len(bad)} of {len(rows)} configurations are at fault: {bad}" if bad else 0)


if __name__ == "__main__":
    main(
        map(int, sys.argv[1].split(",")), [getattr(torch, name) for name in sys.argv[2:]] or DTYPES
    )
