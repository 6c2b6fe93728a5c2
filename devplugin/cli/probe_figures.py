"""One result of `devplugin probe` in words, for its progress lines and its report."""

from devplugin.model.errors import printable
from devplugin.tools.probe.results import ProbeResult


def gbps(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def figures(result: ProbeResult) -> str:
    if result.gbps is None:
        return ""
    parts = [
        f"{gbps(result.gbps)} Gb/s" + (f" of {gbps(result.limit.gbps)}" if result.limit else "")
    ]
    if result.baseline_gbps:
        parts.append(f"baseline {gbps(result.baseline_gbps)}")
    if result.latency_us is not None:
        parts.append(f"{result.latency_us:.1f} us")
    return ", ".join([*parts, *filter(None, [result.via])])


def progress_line(news: ProbeResult | str) -> str:
    if isinstance(news, str):
        return printable(news)
    details = "; ".join(filter(None, [figures(news), news.reason]))
    return printable(f"{news.status:7} {news.test} {news.title}  {details}".rstrip())
