"""Exported models under torch itself, AOTInductor and ONNX Runtime. The oracle is the module that was exported."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import pure_embed as pe
from helpers import POOLINGS, assert_same, descend, jagged, leaves, one_table, random_bags


class Server(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, sample, **options):
    shapes = (tuple({0: Dim.DYNAMIC} for _ in sample),)
    return torch.export.export(Server(function), tuple(sample), dynamic_shapes=shapes, **options)


def in_torch(program, _):
    return program.module()


def in_onnx_runtime(program, folder):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [each.name for each in session.get_inputs()]

    def run(*inputs):
        arrays = dict(zip(names, (each.numpy() for each in inputs), strict=True))
        return list(map(torch.from_numpy, session.run(None, arrays)))

    return run


def in_aot_inductor(program, folder):
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return torch._inductor.aoti_load_package(package)


ROUTES = pytest.mark.parametrize(
    "route", [in_torch, in_onnx_runtime, pytest.param(in_aot_inductor, marks=pytest.mark.exhaustive)]
)


def namespaces(program):
    return {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")}


def pooler(poolings, dtype=torch.float32):
    features = {str(pooling): pe.Feature("t", pooling=pooling) for pooling in poolings}
    emb = pe.freeze(pe.init({"t": pe.Table(9, 8, padding_id=-1, max_norm=0.5, dtype=dtype)}, features, pe.sgd()))

    def pool(values, offsets, weights, square):
        bags = {name: pe.Jagged(values, offsets, None if name == "max" else weights) for name in features}
        forms = bags, dict.fromkeys(features, square), dict.fromkeys(features, square[:, 0])
        return [rows for ids in forms for rows in pe.lookup(emb, ids).values()]

    return pool


def bags_to_pool(bags, length):
    ids = random_bags(9, bags, length, True, spare=length, low=-1)
    return ids.values, ids.offsets, ids.weights, torch.randint(-1, 9, (bags, 3))


@ROUTES
@pytest.mark.parametrize("poolings", [["mean"], pytest.param(POOLINGS, marks=pytest.mark.exhaustive)], ids=len)
def test_lookups_of_any_size_and_the_refusal_of_bad_ones(route, poolings, tmp_path):
    pool = pooler(poolings)
    served = route(exported(pool, bags_to_pool(5, 3)), tmp_path)
    for size in ((9, 7), (1, 1), (3, 0), (0, 2), (300, 200)):
        inputs = bags_to_pool(*size)
        assert_same(served(*inputs), pool(*inputs), 1e-5)
    good, square = jagged([0], [0, 1], [1.0]), torch.zeros(1, 3, dtype=torch.int64)
    bad_bags = [jagged(values, offsets, [1.0]) for values, offsets in (([9], [0, 1]), ([-2], [0, 1]), ([0], [0, 2]))]
    for bags, ids in [*((each, square) for each in bad_bags), (good, square - 2)]:
        with pytest.raises(Exception, match=r"Feature '\w+' has|out of (data )?bounds|API call failed"):
            served(bags.values, bags.offsets, bags.weights, ids)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.exhaustive
def test_other_floats_run_in_onnx_runtime(dtype, tmp_path):
    pool, inputs = pooler(["sum", "max"], dtype), bags_to_pool(9, 7)
    assert_same(in_onnx_runtime(exported(pool, inputs), tmp_path)(*inputs), pool(*inputs), 1e-5)


NORM = nn.BatchNorm1d(8).eval().requires_grad_(False)
MODELS = {
    "product": lambda rows, dense: rows * dense,
    "joined": lambda rows, dense: torch.cat([rows, dense], 1).view(dense.shape[0], 2, 8) * 2,
    "stacked": lambda rows, dense: torch.stack([rows, dense], 1).sum(1),
    "normalized": lambda rows, dense: NORM(rows) + dense,
}


@ROUTES
def test_bags_beside_a_dense_input_serve_a_batch_of_one(route, tmp_path):
    emb = pe.freeze(one_table(torch.randn(9, 8)))

    def predict(values, offsets, dense):
        rows = pe.lookup(emb, {"f": pe.Jagged(values, offsets)})["f"]
        return [model(rows, dense) for model in MODELS.values()]

    def inputs_of(count):
        bags = random_bags(9, count, spare=2)
        return bags.values, bags.offsets, torch.randn(count, 8)

    served = route(exported(predict, inputs_of(5)), tmp_path)
    for count in (1, 7):
        inputs = inputs_of(count)
        assert_same(served(*inputs), predict(*inputs), 1e-5)


def queries_and_exclusions(count):
    seen = random_bags(45, count, longest=30, spare=2, low=-3)
    return torch.randint(-2, 3, (count, 3)).float(), seen.values, seen.offsets


@ROUTES
def test_top_k_with_ties_exclusions_and_too_few_rows(route, tmp_path):
    rows = torch.randint(-2, 3, (40, 3)).float().index_fill(0, torch.tensor(7), math.nan)
    emb = pe.freeze(one_table(rows, padding_id=3))

    def search(queries, values, offsets):
        found = [pe.retrieval.top_k(emb, "t", queries, k, exclude=pe.Jagged(values, offsets)) for k in (1, 10, 50)]
        return leaves([*found, pe.retrieval.top_k(emb, "t", queries, 5)])

    program = exported(search, queries_and_exclusions(4))
    assert "aten" in namespaces(program) <= {"aten", "higher_order"}
    served = route(program, tmp_path)
    for count in (1, 6):
        inputs = queries_and_exclusions(count)
        assert_same(served(*inputs), search(*inputs))


@pytest.mark.parametrize("bits", [8, 32])
def test_a_program_searches_for_one_query_and_refuses_too_many_bags(bits):
    emb = pe.quantize(one_table(torch.randn(40, 3)), bits)

    def search(queries, values, offsets):
        return pe.retrieval.top_k(emb, "t", queries, 5, exclude=pe.Jagged(values, offsets))

    served, inputs = exported(search, queries_and_exclusions(4)).module(), queries_and_exclusions(1)
    assert_same(served(*inputs), search(*inputs), 1e-5)
    with pytest.raises((ValueError, RuntimeError), match="exclude needs"):
        served(inputs[0], *queries_and_exclusions(3)[1:])


@pytest.mark.parametrize("strict", [False, True])
def test_quantized_bags_join_other_features_if_there_are_as_many(strict):
    emb = pe.quantize(pe.init({"t": pe.Table(9, 8)}, dict.fromkeys("fg", pe.Feature("t")), pe.sgd()), 8)

    def join(user, values, offsets):
        return pe.lookup(emb, {"f": user, "g": pe.Jagged(values, offsets)}, joined=True)

    def inputs_of(users, bags):
        seen = random_bags(9, bags, spare=2)
        return torch.randint(9, (users,)), seen.values, seen.offsets

    served, one = exported(join, inputs_of(3, 3), strict=strict).module(), inputs_of(1, 1)
    assert_same(served(*one), join(*one))
    with pytest.raises((RuntimeError, AssertionError), match=r"Runtime assertion|Guard failed"):
        served(*inputs_of(2, 3))


def test_a_program_whose_vmap_maps_over_exclusions():
    emb = pe.freeze(one_table(torch.randn(9, 4)))
    inputs = torch.randn(2, 2, 4), torch.randint(9, (2, 3)), torch.tensor([[0, 1, 3], [0, 2, 3]])
    search = torch.func.vmap(lambda queries, *seen: pe.retrieval.top_k(emb, "t", queries, 3, exclude=pe.Jagged(*seen)))
    assert_same(torch.export.export(Server(search), inputs).module()(*inputs), search(*inputs))


def test_an_old_state_is_refused_as_a_sample_but_its_copy_is_not():
    rows, ids = torch.randn(9, 4), torch.tensor([1, 2])
    old = one_table(rows)
    new = pe.update(old, {"f": ids}, {"f": torch.ones(2, 4)})
    server = Server(lambda emb, ids: pe.lookup(emb, {"f": ids})["f"])
    with pytest.raises(ValueError, match="has since been updated"):
        torch.export.export(server, (old, ids))
    served = torch.export.export(server, (copy.deepcopy(old), ids)).module()
    assert_same([served(old, ids), served(new, ids)], [rows[ids], new.table("t")[ids]])


def three_tables():
    tables = {"small": pe.Table(10, 8), "large": pe.Table(50_000, 8), "keyed": pe.Table(9, 4, keyed=True)}
    return pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.adam())


def left_behind(emb, _):
    descend(emb, {"small": torch.arange(3)})
    return emb


def mapped(emb, folder):
    pe.save(pe.freeze(emb), folder / "tables")
    return pe.load(folder / "tables", mmap=True)


@pytest.mark.parametrize("kept", [lambda emb, _: pe.freeze(emb), lambda emb, _: emb, left_behind, mapped])
def test_a_program_holds_only_torchs_operators_and_the_tables_that_it_reads(kept, tmp_path):
    emb = kept(three_tables(), tmp_path)

    def similar(ids):
        return pe.retrieval.top_k(emb, "small", pe.lookup(emb, {"small": ids})["small"], 3)

    program, file = exported(similar, [torch.arange(4)]), io.BytesIO()
    torch.export.save(program, file)
    assert "aten" in namespaces(program) <= {"aten", "higher_order"}
    assert [each.untyped_storage().nbytes() for each in program.constants.values()] == [10 * 8 * 4]
    assert_same(torch.export.load(file).module()(torch.arange(7)), similar(torch.arange(7)), 1e-6)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.unused = nn.Embedding(20, 8, padding_idx=0), nn.Embedding(5_000, 8)
        self.seen, self.layers = nn.EmbeddingBag(30, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    def forward(self, user, seen):
        return self.layers(self.users(user) + self.seen(seen))


@ROUTES
def test_a_split_module(route, tmp_path):
    module = Tower().eval()
    state, apply = pe.convert.split(module, pe.adam())
    frozen, inputs = pe.freeze(state), (torch.arange(6), torch.randint(30, (6, 4)))
    program = exported(lambda *inputs: [apply(frozen, *inputs)], [each[:3] for each in inputs])
    assert sum(each.untyped_storage().nbytes() for each in program.constants.values()) < 5_000
    assert_same(route(program, tmp_path)(*inputs), [module(*inputs).detach()], 1e-5)


def test_a_program_leaves_grad_mode_alone():
    emb, queries = pe.quantize(three_tables(), 8), torch.randn(3, 8)
    exported(lambda queries: pe.retrieval.top_k(emb, "small", queries, 3), [queries]).module()(queries)
    assert torch.is_grad_enabled()


def test_a_strict_export_searches_too():
    emb, ids = pe.freeze(three_tables()), torch.arange(3)

    def similar(ids):
        return pe.retrieval.top_k(emb, "small", pe.lookup(emb, {"small": ids})["small"], 3)

    program = exported(similar, [ids], strict=True)
    assert "aten" in namespaces(program) <= {"aten", "higher_order"}
    assert_same(program.module()(ids), similar(ids), 1e-6)


@pytest.mark.exhaustive
def test_what_needs_the_library_is_refused_by_the_conversion_to_onnx(tmp_path):
    emb = pe.freeze(three_tables())
    with pytest.raises(torch.onnx.OnnxExporterError, match="pure_embed"):
        in_onnx_runtime(exported(lambda keys: pe.lookup(emb, {"keyed": keys}), [torch.arange(3)]), tmp_path)


@pytest.mark.parametrize("route", [in_onnx_runtime, pytest.param(in_aot_inductor, marks=pytest.mark.exhaustive)])
def test_a_stack_under_vmap_raises_for_a_bad_id(route, tmp_path):
    """In plain torch it raises too, but torch's graph then never leaves its level of vmap."""
    members = [pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(), seed=seed) for seed in range(2)]
    stack, ids = pe.freeze(pe.stack(members)), torch.arange(150_000).view(-1, 3) % 9

    def pool(ids):
        return [torch.func.vmap(lambda emb: pe.lookup(emb, {"f": ids})["f"])(stack)]

    served = route(torch.export.export(Server(pool), (ids,)), tmp_path)
    assert_same(served(ids), pool(ids), 1e-5)
    with pytest.raises(Exception, match=r"out of (data )?bounds|Expected u\d|API call failed"):
        served(ids + 1)


@pytest.mark.parametrize("is_jagged", [False, True])
def test_a_program_whose_vmap_maps_over_ids(is_jagged):
    emb = pe.freeze(pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd()))
    inputs = torch.randint(9, (3, 5)), torch.tensor([[0, 2, 5], [0, 0, 4], [0, 5, 5]])
    as_ids = {False: lambda values, _: values, True: pe.Jagged}[is_jagged]

    def pool(values, offsets):
        return torch.func.vmap(lambda *given: pe.lookup(emb, {"f": as_ids(*given)})["f"])(values, offsets)

    program = torch.export.export(Server(pool), inputs)
    assert_same(program.module()(*inputs), pool(*inputs), 1e-6)


CONTAINERS = {
    "Jagged": lambda _: {"f": jagged([1, 2], [0, 2])},
    "Columns": lambda _: pe.Columns(["f"], torch.tensor([[1], [2]])),
    "Packed": lambda emb: pe.pack(emb, {"f": torch.tensor([1, 2])}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_loaded_program_takes_the_containers_of_ids_that_it_was_exported_with(container, tmp_path):
    emb = pe.freeze(pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd()))
    ids = CONTAINERS[container](emb)
    torch.export.save(torch.export.export(Server(lambda ids: pe.lookup(emb, ids)), (ids,)), tmp_path / "model.pt2")
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(ids), pe.lookup(emb, ids))
