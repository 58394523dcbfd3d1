"""Compiles what the real launchers ask for, for four generations of cards, with no GPU.

A configuration is a kernel with its compile-time arguments. Triton also specialises each one on
dtypes, and on sizes that are 1 or a multiple of 16. An aligned variant of each configuration is
compiled for sm_90, and an odd one for each other generation in turn. FASTMLR_COMPILE_ALL=1 compiles
both for all four.
"""

import itertools
import os
import re
import subprocess
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction
from triton_kernels.branches import BF16, BRANCHES, F16, F32, with_fault

from fastmlr.kernels import prior
from fastmlr.ops._runtime import gpu_selection, routing
from fastmlr.ops._runtime.cases import Case
from fastmlr.ops.topk_prior import triton as _prior
from fastmlr.testing._ops import OPS

# The sm_80 code also has to fit the cards of compute capability 8.6 and 8.9.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
IN_TURN = (80, 100, 120)
FLOAT16_PRODUCTS = {90: r"wgmma\.mma_async\S+f16", 100: r"tcgen05\.mma\S+f16"}
OPTIONS = {op: OPS[op].options for op in OPS if OPS[op].gpu_backend == "triton"}


@dataclass(frozen=True)
class Variant:
    source: triton.compiler.ASTSource
    options: dict

    @property
    def configuration(self):
        kernel = self.source.fn
        constants = {kernel.params[i]: value for (i,), value in self.source.constants.items()}
        chosen = [f"{p.name}={x}" for p, x in constants.items() if p.is_constexpr or x is None]
        return " ".join([kernel.__name__, *chosen])


def record(calls):
    """The variants that Triton would compile for these (op, case, dtype, route). Nothing is run."""
    variants, run, device = [], JITFunction.run, object()  # a new device has an empty cache

    def note(source, target, options):
        variants.append(Variant(source, options))
        return source

    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(triton.runtime.driver, "_active", driver)
        patches.setattr(triton.compiler, "compile", note)
        patches.setattr(JITFunction, "run", lambda *a, **k: run(*a, **k | {"warmup": True}))
        patches.setattr(routing, "interpreting", lambda: True)  # admits CPU tensors
        patches.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
        patches.setattr(gpu_selection, "INTERPRETED_ROWS", 1)
        for op, case, dtype, route in calls:
            problem = OPS[op](case, "cpu", dtype)
            with routing.forcing(route):
                problem.step(problem.ours("triton"))
    return variants


def every_call(label_counts, widths, dtypes):
    for dtype, width, n, op in itertools.product(dtypes, widths, label_counts, OPTIONS):
        sizes = {"n": n, "k": min(n, 7), "queries": n}  # any other size is a width
        shape = {name: sizes.get(name, width) for name in OPS[op].benchmarks[0].shape}
        for flags in itertools.product([False, True], repeat=len(OPTIONS[op])):
            case = Case(shape, options=tuple(itertools.compress(OPTIONS[op], flags)))
            for route in OPS[op].routes.get("triton", [None]):
                yield op, case, dtype, route


def by_configuration(variants):
    groups = {}
    for variant in variants:
        groups.setdefault(variant.configuration, []).append(variant)
    return groups


def objections(variant, architecture, folder):
    options = {name: variant.options[name] for name in ("num_warps", "num_stages", "maxnreg")}
    kernel = triton.compile(variant.source, GPUTarget("cuda", architecture, 32), options)
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([tool, "-res-usage", folder / "kernel.cubin"], text=True)

    name, instruction = variant.configuration, ""
    if name.startswith(("packed_tiles", "cosine_tiles")):
        instruction = FLOAT16_PRODUCTS.get(architecture, r"mma\.sync\S+f16")
    elif name.startswith("slice_products"):  # these tiles are too small for the newer instructions
        instruction = r"mma\.sync\S+f16"
    elif name.startswith("in_place_tiles") or "sums=None" in name:
        instruction = r"mma\.sync\S+tf32"
    faults = {
        "too much shared memory": kernel.metadata.shared > SHARED_BYTES[architecture],
        "spills": re.search(r"STACK:(\d+)", usage)[1] != "0",
        "no tensor cores": not re.search(instruction, kernel.asm["ptx"]),
    }
    return [fault for fault, found in faults.items() if found]


@pytest.fixture(scope="module")
def configurations():
    """Each one's variants, from aligned float32 to odd bfloat16."""
    found = by_configuration(record(every_call((48, 21), (32, 19), (F32, F16, BF16))))
    return by_configuration(record(BRANCHES.values())) | found  # some take larger sizes


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_configuration_compiles_well(architecture, configurations, tmp_path):
    found = {}
    for number, (name, variants) in enumerate(configurations.items()):
        chosen = variants[:1] if architecture == 90 else []
        if architecture == IN_TURN[number % len(IN_TURN)]:
            chosen = variants[-1:]
        if os.environ.get("FASTMLR_COMPILE_ALL"):
            chosen = [variants[0], variants[-1]]
        for variant in chosen:
            if faults := objections(variant, architecture, tmp_path):
                found[f"{name} {variant.source.signature} {variant.source.attrs}"] = faults
    assert not found


def test_sizes_that_become_the_constant_one_are_accepted():
    """Such an argument is no longer a tensor, which only the compiler's front end notices."""
    target = GPUTarget("cuda", 90, 32)
    backend = triton.compiler.make_backend(target)
    options = backend.parse_options({})
    kernels = {v.source.fn: v.source for v in record(every_call((1, 33), (1,), (F32,)))}
    for source in kernels.values():
        context = triton._C.libtriton.ir.context()
        triton._C.libtriton.ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        assert source.make_ir(
            target, options, functions, backend.get_module_map(), context
        ).verify()


def test_no_kernel_is_compiled_for_the_value_of_a_float(configurations):
    """`launch` leaves floats out of its key."""
    sources = [variant.source for variants in configurations.values() for variant in variants]
    assert not [x for source in sources for x in source.constants.values() if type(x) is float]


def test_counts_of_elements_may_pass_32_bits(configurations):
    counts = {"update_rows": "size", "merge_rows": "height", "scale_unless_one": "count"}
    sources = {x[0].source.fn.__name__: x[0].source for x in configurations.values()}
    assert {sources[kernel].signature[count] for kernel, count in counts.items()} == {"i64"}


def test_the_branch_cases_run_every_configuration(configurations):
    assert set(by_configuration(record(BRANCHES.values()))) == set(configurations)


def test_fifty_label_counts_need_few_kernels():
    groups = by_configuration(record(every_call(range(1, 400, 8), (32,), (F32,))))
    assert max(map(len, groups.values())) <= 2, {name: len(x) for name, x in groups.items()}


@pytest.mark.parametrize(
    ("name", "option", "fault"),
    [
        ("project_gradient", {"maxnreg": 24}, "spills"),
        ("cosine_tiles PLANES=2", {"num_stages": 6}, "too much shared memory"),
    ],
)
def test_a_planted_launch_setting_fails(name, option, fault, configurations, tmp_path):
    variant = configurations[name][0]
    assert fault in objections(replace(variant, options=variant.options | option), 80, tmp_path)


def faulty_prior(right, wrong, monkeypatch, folder):
    monkeypatch.setattr(_prior, "kernels", with_fault(prior, right, wrong, folder))
    return record([("topk_prior", Case({"n": 9, "d": 9, "k": 4}), F16, None)])[0]


def test_a_planted_product_without_tensor_cores_fails(monkeypatch, tmp_path):
    product = "tl.dot(left, tl.trans(right), dots)"
    variant = faulty_prior(product, "dots + tl.sum(left, 1)[:, None]", monkeypatch, tmp_path)
    assert "no tensor cores" in objections(variant, 90, tmp_path)


def test_a_planted_change_of_type_in_a_loop_fails(monkeypatch, tmp_path):
    variant = faulty_prior("total += dots.to(tl.float64)", "total = dots  #", monkeypatch, tmp_path)
    with pytest.raises(triton.CompilationError):
        objections(variant, 90, tmp_path)
