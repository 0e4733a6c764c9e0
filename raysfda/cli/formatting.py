"""The text output of the commands."""

from typing import Any

from raysfda.errors import format_names


def format_written_path(path: str) -> str:
    return f"Wrote {path}"


def format_evaluation(results: dict[str, Any]) -> str:
    lines = []
    for name, result in results.items():
        excluded = f" ({result['left_out']:,} excluded)" if result["left_out"] else ""
        lines.append(
            f"{name}: accuracy {result['accuracy']:.2f}, per-class mean {result['class_mean_accuracy']:.2f}, "
            f"on {result['images']:,} images{excluded}"
        )
    return "\n".join(lines)


def format_inspection(summaries: dict[str, Any]) -> str:
    lines = []
    for name, summary in summaries.items():
        lines.append(
            f"{name}: {summary['images']:,} images, {len(summary['classes'])} classes; "
            f"its store will take {summary['store_bytes'] / 1e6:,.1f} MB"
        )
        counts = summary["classes"] | ({"(no label)": summary["unlabelled"]} if summary["unlabelled"] else {})
        lines += [f"  {count:8,}  {label}" for label, count in counts.items()]
        lines += [f"  skipped {image['path']}: {image['reason']}" for image in summary["skipped"]]
        lines += [f"  {count:,} duplicate(s) of files in {domain}" for domain, count in summary["duplicates"].items()]
        if summary["missing_classes"]:
            lines.append(f"  lacks classes that other domains have: {format_names(summary['missing_classes'], 50)}")
        if summary["composited"]:
            lines.append(
                f"  {summary['composited']:,} image(s) composited over white; append ::alpha=ignore to the "
                "path if the fourth channel is not transparency"
            )
        for value_range, count in summary["value_ranges"].items():
            lines.append(f"  {count:,} image(s) scaled to 8 bits from the range {value_range}")
        if summary["warning"]:
            lines.append(f"  ambiguous, and refused as a source: {summary['warning']}")
    return "\n".join(lines)


def format_cache(cache: dict[str, Any]) -> str:
    lines = []
    for entry in cache["entries"]:
        state = "  in use" if entry["in_use"] else ""
        size = f"{entry['bytes'] / 1e6:10,.1f} MB"
        lines.append(f"{size}  {entry['last_used']}  {entry['kind']:9}{entry['name']}{state}")
    if "removed" in cache:
        removed_bytes = sum(entry["bytes"] for entry in cache["removed"])
        lines.append(f"Removed {len(cache['removed']):,} entries ({removed_bytes / 1e9:.2f} GB).")
    lines.append(f"{cache['directory']}: {cache['bytes'] / 1e9:.2f} GB, limit {cache['limit_bytes'] / 1e9:g} GB")
    return "\n".join(lines)


def format_suitability(results: dict[str, Any]) -> str:
    lines = [f"{'task':18}{'DSM':>6}{'TSM':>6}{'sum':>6}  verdict"]
    for task, result in results.items():
        verdict = "suitable" if result["suitable"] else "not suitable"
        lines.append(
            f"{task:18}{result['dsm']:6.2f}{result['tsm']:6.2f}{result['dsm'] + result['tsm']:6.2f}  {verdict}"
        )
    return "\n".join(lines)


def format_diagnosis(diagnosis: dict[str, Any]) -> str:
    lines = []
    for check in diagnosis["checks"]:
        node = f"node {check['node']}: " if check["node"] else ""
        lines.append(f"{'ok' if check['ok'] else 'FAILED':7}{node}{check['name']}: {check['detail']}")
        if not check["ok"]:
            lines.append(f"{'':7}{check['remedy']}")
    return "\n".join(lines)
