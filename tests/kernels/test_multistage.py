"""multistage.cu: every tile of its menu, its builds for each card, and when it is chosen."""

import itertools
import re
import runpy
from dataclasses import replace

import emulator
import pytest
import torch
from invariance_support import bits, tokens
from support import (
    BF16,
    FP16,
    FP32,
    MULTISTAGE,
    ROOT,
    SM_90,
    Guarded,
    assert_same,
    gaussian,
    integers,
    ints,
    meta,
    offset_copy,
    on,
    plan,
    replaced,
    site,
)

import narrowgemm as ng
from narrowgemm.backends import cuda
from narrowgemm.backends.cuda import multistage_tiles
from narrowgemm.backends.cuda.mma_cost import MmaWorkload
from narrowgemm.hardware.target import shared_memory
from narrowgemm.kernels import dump
from narrowgemm.kernels.cuda import compiler
from narrowgemm.kernels.cuda.main_loops import rounding_main_loop
from narrowgemm.kernels.cuda.multistage import MultistageTile, StagedOperands
from narrowgemm.operands.call import Call, check
from narrowgemm.ops import execution
from narrowgemm.ops.planning import forms_of

EMULATED = site("cuda.multistage", "cpu")
A100, RTX_3090, RTX_4090 = [
    ng.Target(arch, multiprocessors=sms)
    for arch, sms in (("sm_80", 108), ("sm_86", 82), ("sm_89", 128))
]
CARDS = [ng.Target(f"sm_{number}") for number in (80, 86, 89, 100, 120, 121)]
# Tokens, weights and precision, for each main loop and each way that scales take.
KINDS = {
    "nvfp4": (BF16, "nvfp4", "high"),
    "mxfp4": (BF16, "mxfp4", "high"),
    "fp6": (BF16, "mxfp6_e2m3", "high"),
    "fp8": (BF16, "mxfp8", "high"),
    "wide scales": (BF16, "fp8_128x128", "high"),
    "relative scales": (FP16, "mxfp4", "high"),
    "stored": ("fp8_1x128", "fp8_128x128", "high"),
    "rebased": ("mxfp8", "mxfp8", "fast"),
    "rounded": (BF16, "nvfp4", "fp8"),
}

ON_FP8_CORES = ("stored", "rebased", "rounded")


def problem_of(kind, m=100, n=4096, k=4096, experts=0, **options):
    first, second, precision = KINDS[kind]
    groups = ng.Groups.from_sizes(meta(torch.int32, experts)) if experts else None
    weights = meta(second, *[experts] * bool(experts), n, k)
    call = Call(meta(first, m, k), weights, groups, precision=precision, **options)
    return forms_of(call, check(call)).asked


def menu_of(problem, target):
    main_loop = rounding_main_loop(problem) or multistage_tiles.usual_loop(problem, target)
    return multistage_tiles.menu(MmaWorkload.of(problem, target, main_loop))


def force(tile, monkeypatch):
    monkeypatch.setattr(cuda.Multistage, "tile", lambda self, problem, target: tile)
    monkeypatch.setattr(execution, "_plans", {})


def name_of(tile):
    return "-".join(re.findall(r"\w+", str([*vars(tile).values()])))


def tiles_to_run():
    """Each shape on the menu once, with the kinds in turn, as far as they have that shape."""
    menus = {
        kind: {
            (tile.block_m, tile.block_n, tile.warps_n, tile.warps_k): tile
            for tile in menu_of(problem_of(kind, experts=3), A100 if kind == "nvfp4" else RTX_4090)
        }
        for kind in KINDS
    }
    kinds = itertools.cycle(KINDS)
    for i, shape in enumerate(menus["nvfp4"]):
        kind = next(kind for kind in kinds if shape in menus[kind])
        tile, marks = menus[kind][shape], [pytest.mark.sanitized] * (i % 7 == 0)
        yield pytest.param(kind, tile, id=f"{kind}-{name_of(tile)}", marks=marks)


@on([MULTISTAGE])
@pytest.mark.parametrize(("kind", "tile"), list(tiles_to_run()))
def test_each_tile_at_each_width(site, kind, tile, monkeypatch):
    """N and K fit no tile evenly, and some rows are in no group."""
    first, second, precision = KINDS[kind]
    sizes = [*range(5, tile.block_m, tile.block_m // tile.widths), 0, 2 * tile.block_m + 1]
    a, b = integers(first, sum(sizes) + 3, 1344), integers(second, len(sizes), 264, 1344)
    groups, guarded = ng.Groups.from_sizes(ints(*sizes)), Guarded((len(a), 264), FP32, site.device)
    force(tile, monkeypatch)
    result = site.grouped_gemm(a, b, groups, out=guarded.out, precision=precision)
    assert_same(result, ng.reference.grouped_gemm(a, b, groups))
    guarded.assert_intact()


@on([MULTISTAGE, EMULATED])
@pytest.mark.sanitized
@pytest.mark.parametrize("offset", [1, 2, 4])
def test_nothing_beyond_a_row_counts_whatever_the_alignment_of_its_scales(site, offset):
    """Tokens and scales go on with NaN. Under an alignment of 4, scales pass through registers."""
    a, b = site.put(integers(BF16, 9, 512)), site.put(integers("nvfp4", 24, 512))
    scale = offset_copy(b.scale.view(torch.uint8), offset)
    a[:, 320:], scale[:, 20:] = torch.nan, 0x7F
    b = replaced(b, data=b.data[:, :160], scale=scale[:, :20], shape=(24, 320))
    assert_same(site.gemm(a[:, :320], b, out_dtype=FP32), ng.reference.gemm(a[:, :320], b))


def sharing(kind, blocks):
    tiles = menu_of(problem_of(kind), RTX_4090)
    tile = next(each for each in tiles if each.stream_k)
    assert (tile.block_m, tile.block_n, tile.block_k) == (16, 128, 128)
    return replace(tile, sharing_blocks=blocks)


@on([MULTISTAGE, EMULATED])
@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("kind", "blocks", "out_dtype"),
    [
        pytest.param("nvfp4", 2, BF16, id="whole tiles first"),
        pytest.param("nvfp4", 4, BF16, id="two parts"),
        pytest.param("mxfp4", 5, FP32, id="through shared memory"),
        pytest.param("wide scales", 13, FP32, id="three parts"),
        pytest.param("rounded", 99, FP32, id="more blocks than K blocks"),
    ],
)
def test_stream_k_adds_every_part_of_every_tile_once(site, kind, blocks, out_dtype, monkeypatch):
    """There are six tiles of three K blocks, and none of M, N and K fits evenly."""
    first, second, precision = KINDS[kind]
    a, b, bias = integers(first, 35, 352), integers(second, 136, 352), integers(FP32, 136)
    guarded = Guarded((35, 136), out_dtype, site.device)
    force(sharing(kind, blocks), monkeypatch)
    result = site.gemm(a, b, bias=bias, out=guarded.out, precision=precision)
    assert_same(result, ng.reference.gemm(a, b, bias=bias, out_dtype=out_dtype))
    guarded.assert_intact()


@on([MULTISTAGE])
@pytest.mark.parametrize(
    "tile", [tile for tile in menu_of(problem_of("nvfp4"), A100) if tile.stream_k], ids=name_of
)
def test_each_tile_under_stream_k(site, tile, monkeypatch):
    a, b = integers(BF16, tile.block_m + 9, 416), integers("nvfp4", 264, 416)
    force(replace(tile, sharing_blocks=5), monkeypatch)
    assert_same(site.gemm(a, b, out_dtype=BF16), ng.reference.gemm(a, b, out_dtype=BF16))


@on([MULTISTAGE, EMULATED])
def test_a_list_runs_a_stream_k_tile_without_sharing(site, monkeypatch):
    """Its blocks are fewer than the first product's tiles, and more than the second's."""
    pairs = [(integers(BF16, m, 128), integers("nvfp4", n, 128)) for m, n in ((35, 136), (3, 8))]
    force(sharing("nvfp4", 4), monkeypatch)
    results = site.grouped_gemm([a for a, _ in pairs], [b for _, b in pairs], out_dtype=FP32)
    for result, (a, b) in zip(results, pairs, strict=True):
        assert_same(result, ng.reference.gemm(a, b))


def test_stream_k_is_chosen_to_fill_a_last_wave_unless_the_bits_must_repeat():
    def tile(**options):
        return multistage_tiles.choose(problem_of("nvfp4", 420, 4096, 14336, **options), A100)

    assert tile().sharing_blocks in (108, 216)
    assert not tile(batch_invariant=True).stream_k
    assert not tile(experts=2).stream_k


@on([MULTISTAGE, EMULATED])
@pytest.mark.parametrize("warps_k", [1, 2])
def test_one_large_scale_anywhere_ends_the_loop_for_small_ones(site, warps_k, monkeypatch):
    """Each tile has it in another K step, and in the rows of one warp."""
    force(MultistageTile(8, 32, 128, warps_n=2, warps_k=warps_k, stages=3), monkeypatch)
    a, b = integers(BF16, 5, 384), integers("mxfp4", 6 * 32, 384)
    scale = torch.full_like(b.scale.view(torch.uint8), 126)
    for tile in range(6):
        scale[32 * tile + 5 * tile, 2 * tile] = 131
    b = replaced(b, scale=scale)
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([MULTISTAGE, EMULATED])
def test_accumulators_that_outgrow_the_stages_are_stored_in_parts(site, monkeypatch):
    tile = MultistageTile(104, 256, 128, warps_n=8)
    assert tile.epilogue_m(StagedOperands.of(problem_of("nvfp4"), tile.loop)) == 56
    force(tile, monkeypatch)
    a, b = integers(BF16, 101, 64), integers("nvfp4", 40, 64)
    assert_same(site.gemm(a, b, out_dtype=FP32), ng.reference.gemm(a, b))


@on([MULTISTAGE])
@pytest.mark.parametrize("kind", ["nvfp4", "wide scales", "stored"])
def test_every_invariant_tile_gives_the_same_bits(site, kind, monkeypatch):
    first, second, _ = KINDS[kind]
    x, weight, results = tokens(150, 1312, FP32), gaussian(second, 328, 1312), []
    a = x.to(first) if first is BF16 else ng.quantize(x, first)
    menu = menu_of(problem_of(kind, batch_invariant=True), RTX_4090)
    for tile in menu if kind == "nvfp4" else menu[::3]:
        force(tile, monkeypatch)
        results.append(site.gemm(a, weight, out_dtype=FP32, batch_invariant=True).cpu())
        assert torch.equal(bits(results[-1]), bits(results[0])), tile
    assert len(results) > 1
    ng.testing.assert_gemm_close(results[0], a, weight)


@pytest.mark.parametrize("kind", KINDS)
def test_every_call_has_a_tile_that_fits_its_card(kind):
    widest = ng.Epilogue(activation=ng.Gated(), out_format="fp8_1x128")
    problems = [problem_of(kind), problem_of(kind, epilogue=widest, batch_invariant=True)]
    targets = [RTX_4090] if kind in ON_FP8_CORES else [A100, RTX_4090]
    for problem, target in itertools.product(problems, targets):
        assert menu_of(problem, target)
        for tile in menu_of(problem, target):
            needed = tile.blocks_per_sm * (tile.geometry(problem).shared_bytes + 1024)
            assert needed <= shared_memory(target) + 1024


BUILDS = {
    "sm_80": ("nvfp4", "wide scales"),
    "sm_86": ("fp6", "relative scales"),
    "sm_89": ("stored", "rounded"),
    "sm_100": ("mxfp4", "fp8"),
    "sm_120": ("nvfp4", "rebased"),
    "sm_121": ("mxfp4", "stored"),
}


@pytest.mark.parametrize(
    ("arch", "kind", "experts", "block_m"),
    [("sm_80", "fp6", 8, 64), ("sm_120", "wide scales", 0, 48), ("sm_100", "mxfp4", 0, 56)],
)
def test_tiles_at_the_limit_of_the_registers_do_not_spill(arch, kind, experts, block_m):
    problem = problem_of(kind, experts=experts)
    tiles = [tile for tile in menu_of(problem, ng.Target(arch)) if tile.block_m == block_m]
    assert tiles
    for tile in tiles:
        assert " 0 bytes spill stores" in compiler.build(tile.variant([problem], arch, False)).log


@pytest.mark.parametrize(
    ("arch", "kind"), [(arch, kind) for arch in BUILDS for kind in BUILDS[arch]]
)
def test_its_largest_tile_compiles_without_spills(arch, kind, tmp_path):
    problem = problem_of(kind, k=2880, epilogue=ng.Epilogue(activation=ng.Gated()))
    tile = max(
        menu_of(problem, ng.Target(arch)),
        key=lambda tile: tile.block_m * tile.block_n * tile.blocks_per_sm * tile.warps_k,
    )
    built = compiler.build(tile.variant([problem], arch, is_list=False))
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", built.log) == ["0", "0"]
    assert "warning" not in built.log
    if kind in ON_FP8_CORES or tile.dependent_launch:
        (tmp_path / "kernel.cubin").write_bytes(built.image)
        code = dump.disassemble(tmp_path / "kernel.cubin")
        assert ("QMMA" in code) == (kind in ON_FP8_CORES)
        # ptxas may move a read-only load, and none may pass the wait for the previous kernel.
        assert code.find("ACQBULK") < code.index("LDG")
        assert ("ACQBULK" in code) == tile.dependent_launch


@pytest.mark.parametrize(
    "target", [A100, RTX_3090, RTX_4090, *CARDS[3:]], ids=lambda each: each.arch
)
def test_it_is_chosen_between_few_tokens_and_many(target):
    assert plan(BF16, "nvfp4", 1, target).kernel == "cuda.mma"
    for weights in ("nvfp4", "mxfp6_e2m3", "fp8_128x128"):
        assert plan(BF16, weights, 80, target).kernel == "cuda.multistage"
    groups = ng.Groups.from_sizes(meta(torch.int32, 32))
    x, weights = meta(BF16, 8192, 2048), meta("mxfp4", 32, 1536, 2048)
    assert ng.explain(x, weights, groups, target=target).kernel == "cuda.multistage"
    assert plan(BF16, "nvfp4", 1, target, batch_invariant=True).kernel == "cuda.multistage"


def test_the_crossover_to_widening_follows_the_cards_rates():
    """Widening costs bandwidth, and buys the tensor cores' full rate, where mma.sync lacks it."""

    def crossover(target):
        plans = {m: plan(BF16, "mxfp6_e2m3", m, target, k=14336) for m in (64, 256, 4096, 65536)}
        return next((m for m in plans if plans[m].kernel == "vendor.widen"), None)

    targets = (ng.Target("sm_100", multiprocessors=148), A100, RTX_4090)
    assert list(map(crossover, targets)) == [256, 4096, None]


@pytest.mark.parametrize("block", [256, 512])
def test_a_result_in_the_longest_blocks_is_planned_too(block):
    epilogue = ng.Epilogue(out_format=ng.Format("e4m3", block, "fp32"))
    found = plan(BF16, "mxfp8", 100, RTX_4090, epilogue=epilogue)
    assert found.kernel == "cuda.multistage" and ("a pass" in found.details) == (block == 512)


def test_hopper_leaves_it_out():
    found = plan(BF16, "nvfp4", 100, SM_90)
    assert found.kernel == "cuda.wgmma" and "without wgmma" in found.rejected["cuda.multistage"]


def test_fp8_tensor_cores_are_used_from_sm_89_on_and_for_rounding_only_where_they_pay():
    def loop(first, second, m, target, **options):
        details = plan(first, second, m, target, backend="cuda.multistage", **options).details
        return re.search(r"MainLoop\.(\w+)", details)[1]

    assert loop("fp8_row", "fp8_row", 100, RTX_4090) == "stored"
    assert loop("fp8_row", "fp8_row", 100, A100) == "dequantized"
    assert loop(BF16, "nvfp4", 1000, RTX_4090, precision="fp8") == "rounded"
    assert loop(BF16, "fp8_row", 1000, RTX_4090, precision="fp8") == "stored"
    assert loop(BF16, "nvfp4", 8, RTX_4090, precision="fp8") == "dequantized"
    assert loop(BF16, "nvfp4", 1000, A100, precision="fp8") == "dequantized"
    assert plan("fp8_1x128", "fp8_128x128", 100, RTX_4090).kernel == "cuda.multistage"


@pytest.mark.emulated
def test_the_tool_runs_the_tile_of_another_card(capsys):
    main = runpy.run_path(str(ROOT / "tools" / "time_as_other_card.py"))["main"]
    with emulator.emulating():
        main(["sm_80", "--shared-kib", "99", "mxfp4,140,16,128,2"], device="cpu")
    assert re.search("cuda.multistage.*dependent_launch=False", capsys.readouterr().out)
