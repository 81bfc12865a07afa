"""Export leaves `vmap` and `autocast` in a graph as calls of their own, and a trace can hold only ATen's ops."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from .expressions import Unsupported, allowing_zero

_NESTING = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}


def plain_module(program: ExportedProgram) -> tuple[ExportedProgram, GraphModule, list[Any]]:
    """A program, its module without transforms, and the conditions that the program lacks for that module.

    Tracing a whole program again takes longer than exporting it, and most use `vmap` only to build a mask.
    """
    module = program.module(check_guards=False)
    with contextlib.suppress(Exception):  # As many types as from export itself. The long way reports them.
        conditions = _resolve_vmaps(module)
        if not _has_transforms(module):
            return program, module, conditions
    program = with_plain_ops(program)
    return program, program.module(check_guards=False), []


def with_plain_ops(program: ExportedProgram) -> ExportedProgram:
    if not _has_transforms(program.graph_module):
        return program
    try:
        plain: ExportedProgram = program.run_decompositions({})
    except Exception as error:  # As many types as from export itself.
        raise Unsupported(f"torch.export cannot resolve its use of vmap or autocast: {error}") from error
    plain._guards_code = list(dict.fromkeys([*program._guards_code, *plain._guards_code]))
    return plain


def _has_transforms(module: GraphModule) -> bool:
    """A block that turns autocast off changes nothing unless another turns it on."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(
        _is_functorchs(node) or (node.target is torch.ops.higher_order.wrap_with_autocast and node.args[2])
        for graph in graphs
        for node in graph.nodes
    )


def _is_functorchs(node: Node) -> bool:
    return (getattr(node.target, "__module__", None) or "").startswith("torch._functorch")


def _resolve_vmaps(module: GraphModule) -> list[Any]:
    """Traces each `vmap` again by itself. Returns what that assumed of the sizes."""
    regions = list(_vmap_regions(module.graph))
    if not regions:
        return []
    mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    known = len(mode.shape_env.guards)
    # Once an export has ended, its sizes would ignore new guards.
    with mode, mock.patch.object(mode.shape_env, "frozen", False):
        for region in regions:
            _replace_by_ops(module, region)
    for node in list(module.graph.nodes):
        if _is_functorchs(node) and node.target.__name__ == "lazy_load_decompositions":
            module.graph.erase_node(node)
    return [allowing_zero(mode.shape_env.replace(guard.expr)) for guard in mode.shape_env.guards[known:]]


def _vmap_regions(graph: Graph) -> Iterator[list[Node]]:
    depth, region = 0, []
    for node in graph.nodes:
        change = _NESTING.get(node.target.__name__, 0) if _is_functorchs(node) else 0
        if depth > 0 or change > 0:
            region.append(node)
        depth += change
        if depth == 0 and region:
            yield region
            region = []


def _replace_by_ops(module: GraphModule, region: list[Node]) -> None:
    inside = set(region)
    sources = dict.fromkeys(source for node in region for source in node.all_input_nodes if source not in inside)
    inputs = [node for node in sources if "val" in node.meta]
    # Such as a function that the region applies.
    attributes = {node: operator.attrgetter(str(node.target))(module) for node in sources if "val" not in node.meta}
    outputs = [node for node in region if not inside.issuperset(node.users)]

    def run(*values: Any) -> list[Any]:
        known = attributes | dict(zip(inputs, values, strict=True))
        for node in region:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [known[node] for node in outputs]

    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        traced = make_fx(run)(*(node.meta["val"] for node in inputs)).graph
    finally:
        # An op that fails leaves its levels of `vmap` open.
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
    if traced.find_nodes(op="get_attr"):
        raise Unsupported("its vmap makes a constant")
    with module.graph.inserting_before(region[-1].next):
        results = module.graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True)))
    for node, result in zip(outputs, results, strict=True):  # type: ignore[arg-type]
        node.replace_all_uses_with(result)
    for node in reversed(region):
        module.graph.erase_node(node)
