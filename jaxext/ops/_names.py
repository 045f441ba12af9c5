"""For each op, which named axis means what. Each lays out a call's arguments for the plain op."""

from jaxext.axes._axis import Axis
from jaxext.axes._named import aligned
from jaxext.ops._dispatch import Call


def norm(call: Call) -> list[Axis]:
    default = next((call[name].axes for name in ("scale", "bias") if call.has(name)), ())
    (width,) = call.axes("x", "the axis to normalise", default=default)
    axes = [*call.others("x", width), width]
    call.lay_out("x", *axes)
    for name in "scale", "bias":
        call.lay_out(name, width)
    return axes


def cross_entropy(call: Call) -> list[Axis]:
    default = call.others("logits", *call["labels"].axes)
    (classes,) = call.axes("logits", "the classes", default=default)
    batch = call.others("logits", classes)
    call.lay_out("logits", *batch, classes)
    call.lay_out("labels", *batch, broadcasts=True)
    return batch


def linear_cross_entropy(call: Call) -> list[Axis]:
    (classes,) = call.axes("weight", "the classes", default=call.others("weight", *call["x"].axes))
    (width,) = call.others("weight", classes, count=1)
    batch = call.others("x", width)
    call.lay_out("x", *batch, width)
    call.lay_out("weight", width, classes)
    call.lay_out("labels", *batch, broadcasts=True)
    call.lay_out("bias", classes)
    return batch


def attention(call: Call) -> list[Axis]:
    length, heads, width = call.axes("query", "the positions", "the heads", "the width")
    batch = call.others("query", length, heads, width)
    keys, key_heads = pair = call.others("key", *batch, width, count=2)
    if keys.name == heads.name or key_heads.name == length.name:
        key_heads, keys = pair
    elif keys.name != length.name and key_heads.name != heads.name:
        raise ValueError(
            f"attention: `key` has {keys} and {key_heads}, and either could be its positions. "
            f"Name its heads {heads.name!r}, even if they are fewer."
        )
    call.lay_out("query", *batch, length, heads, width)
    for name in "key", "value":
        call.lay_out(name, *batch, keys, key_heads, width)
    for name in filter(call.has, ("bias", "mask")):
        if keys.name == length.name and call[name].has_axis(keys):
            raise ValueError(
                f"attention: `{name}` has the axis {keys.name!r}, which could mean the queries or "
                "the keys. Give the positions of `key` and `value` another name."
            )
        call.arguments[name] = aligned(call[name], [*batch, heads, length, keys])
    for name in filter(call.has, ("query_offset", "query_seq_lengths", "key_value_seq_lengths")):
        call.lay_out(name, *batch, broadcasts=True)
    if isinstance(ids := call.arguments.get("segment_ids"), tuple) and len(ids) == 2:
        own = Call(call.op, dict(zip(("segment_ids[0]", "segment_ids[1]"), ids, strict=True)), None)
        for name, axis in zip([*own.arguments], (length, keys), strict=True):
            own.lay_out(name, *batch, axis, broadcasts=True)
        call.arguments["segment_ids"] = tuple(own.arguments.values())
    else:
        call.lay_out("segment_ids", *batch, keys, broadcasts=True)
    return [*batch, length, heads, width]


def selective_scan(call: Call) -> list[Axis]:
    (length,) = call.axes("x", "the positions")
    (state,) = call.others("A", *call["x"].axes, count=1)
    (width,) = call.others("A", state, count=1)
    batch = call.others("x", length, width)
    for name, last in ("x", width), ("delta", width), ("B", state), ("C", state):
        call.lay_out(name, *batch, length, last, broadcasts=True)
    call.lay_out("A", width, state)
    call.lay_out("D", width)
    return [*batch, length, width]


def grouped_matmul(call: Call) -> list[Axis]:
    (groups,) = call.others("group_sizes", count=1)
    (rows,) = call.others("x", *call["weights"].axes, count=1)
    (depth,) = call.others("x", rows, count=1)
    (width,) = call.others("weights", groups, depth, count=1)
    call.lay_out("x", rows, depth)
    call.lay_out("weights", groups, depth, width)
    call.lay_out("group_sizes", groups)
    return [rows, width]


def embedding_bag(call: Call) -> list[Axis]:
    if len(call.given) != 2:
        raise ValueError(
            "embedding_bag: `axis` must name the rows of `table` and then the bag of `indices`."
        )
    vocabulary = call["table"].resolve_axis(call.given[0])
    bag = call["indices"].resolve_axis(call.given[1])
    (width,), batch = call.others("table", vocabulary, count=1), call.others("indices", bag)
    call.lay_out("table", vocabulary, width)
    call.lay_out("indices", *batch, bag)
    call.lay_out("weights", *batch, bag, broadcasts=True)
    return [*batch, width]


def gather_scatter(call: Call) -> list[Axis | str]:
    (nodes,), (edges,) = call.axes("x", "the nodes"), call.others("src", count=1)
    rest = call.others("x", nodes)
    call.lay_out("x", nodes, *rest)
    for name in "src", "dst", "weights":
        call.lay_out(name, edges)
    return [call.count("num_nodes", nodes.name), *rest]


def segments(call: Call) -> list[Axis | str]:
    (rows,) = call.others("segment_ids", count=1)
    rest = call.others("data", rows)
    call.lay_out("data", rows, *rest)
    call.lay_out("segment_ids", rows)
    return [call.count("num_segments", rows.name), *rest]


def segment_softmax(call: Call) -> list[Axis | str]:
    rows = call["segment_ids"].axes
    return [*rows, *segments(call)[1:]]


def histogram(call: Call) -> list[str]:
    axes = call["indices"].axes
    for name in "indices", "weights":
        call.lay_out(name, *axes, broadcasts=True)
    return [call.count("num_bins", "bins")]
