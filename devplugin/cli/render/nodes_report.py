"""What `devplugin nodes` prints: the nodes as a tree, grouped by their labels."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from devplugin.cli.render import counted
from devplugin.extender.summary import ClusterSummary, NodeFit, NodeSummary
from devplugin.model.errors import printable


def show(summary: ClusterSummary) -> None:
    console = Console(highlight=False)
    if not summary.nodes:
        console.print("No node has GPUs or RDMA NICs.")
        return
    tree = Tree(_heading("", summary.nodes))
    _grow(tree, summary.nodes, summary.label_keys)
    console.print(tree)


def _grow(tree: Tree, nodes: Sequence[NodeSummary], keys: Sequence[str]) -> None:
    if not keys:
        for node in nodes:
            tree.add(_leaf(node))
        return
    groups: dict[str | None, list[NodeSummary]] = {}
    for node in nodes:
        groups.setdefault(node.labels.get(keys[0]), []).append(node)
    if list(groups) == [None]:
        _grow(tree, nodes, keys[1:])
        return
    level = keys[0].rpartition("/")[2]
    for value in sorted(groups, key=lambda value: (value is None, value)):
        title = f"no {level}" if value is None else f"{level} {value}"
        _grow(tree.add(_heading(f"{title}: ", groups[value])), groups[value], keys[1:])


def _heading(title: str, nodes: Sequence[NodeSummary]) -> Text:
    free: Counter[str] = Counter()
    for node in nodes:
        free.update({resource: count.free for resource, count in node.resources.items()})
    parts = [counted(len(nodes), "node"), *(f"{n} {resource} free" for resource, n in free.items())]
    if answers := [node.answer for node in nodes if node.answer]:
        parts.append(f"fits on {sum(answer.fits is True for answer in answers)}")
    return Text.assemble((printable(title), "bold"), printable(", ".join(parts)))


def _leaf(node: NodeSummary) -> Text:
    parts = [f"{s.free}/{s.total} {resource}" for resource, s in node.resources.items()]
    if node.largest_whole_group is not None:
        parts.append(f"whole group of {node.largest_whole_group}")
    line = Text.assemble(
        (printable(node.name), "bold"), "  ", printable(node.problem or ", ".join(parts))
    )
    return (
        Text("\n").join([line, _answer(node.answer)]) if node.answer and not node.problem else line
    )


def _answer(answer: NodeFit) -> Text:
    if not answer.fits:
        lead, style = ("cannot tell", "dim") if answer.fits is None else ("does not fit", "red")
        return Text(f"{lead}: {printable(answer.reason or '')}", style)
    if answer.shortfall:
        return Text(f"fits, score {answer.score}, but {'; '.join(answer.shortfall)}", "yellow")
    return Text(f"fits as on an idle node, score {answer.score}", "green")
