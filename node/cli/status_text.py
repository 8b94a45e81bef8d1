"""A node's status for a person: whether it works, what is wrong, and then its main figures. `--json` has the rest."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from peerloom.node.http.dashboard.health import problems

Status = Mapping[str, Any]

_TRAINING_STATES = {
    "passes": "training",
    "idle": "up to date",
    "filling": "filling its buffers",
    "no data": "waiting for samples",
}


def size_text(size: float) -> str:
    power = next((power for power in range(4) if size < 999.5 * 1000**power), 4)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def shares_text(state: Status) -> str:
    """Which versions of a model run where."""
    parts = [f"{version[:12]} on {percent:g}%" for version, percent in state["live"].items()] or ["nothing live"]
    if order := state["scheduled"]:
        parts.append(f"{order['version'][:12]} for everyone from {order['at']}")
    return ", ".join(parts)


def scores_text(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{measure} {value:.4g}" for measure, value in scores.items())


def training_text(report: Status) -> str:
    state = _TRAINING_STATES.get(report["state"], report["state"])
    if report["state"] == "waiting":
        return f"waiting to start {report['start']}"
    if not report.get("steps"):
        return str(state)
    scores = f"; {scores_text(report['scores'])}" if report.get("scores") else ""
    return f"{state}, at step {report['steps']:,} with {_counted(report['samples'], 'sample')}{scores}"


def status_lines(status: Status) -> list[str]:
    """`status` is what `peerloom status --json` prints."""
    role, running = status["role"], status["running"]
    who = {"trainer": "The trainer", "micro": "The micro node"}.get(role) or f"The {role} {status.get('name', '')}"
    if "network" not in status:
        return [f"{who.strip()} {'is starting' if running else 'is not running, and has left no report'}."]
    found = [("Problem" if each.serious else "Warning", each.text) for each in problems(status)]
    found += [("Warning", text) for text in _troubles(status)]
    if running:
        state = "is running, with problems" if found else "is running, and all is well"
    else:
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(status["written"]))
        state = f"is not running. This is its report of {written}"
    rows = list(_figures(status))
    width = min(max(len(label) for label, _ in rows), 24)
    return [
        f"{who} of {status['network']['name']} {state}.",
        *(f"{kind}: {text}" for kind, text in found),
        "",
        *(f"{label:{width}}  {text}" for label, text in rows),
        "",
        "--json gives the whole report.",
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _troubles(status: Status) -> Iterator[str]:
    """What a person should know, although it is no matter for a health check."""
    if problem := status.get("device", {}).get("problem"):
        yield problem
    for name, report in status.get("training", {}).items():
        reasons = (
            report.get("erasure"),
            report.get("judge_error"),
            report.get("reinforcement", {}).get("actors_problem"),
        )
        yield from (f"Model {name}: {reason}" for reason in reasons if reason)


def _figures(status: Status) -> Iterator[tuple[str, str]]:
    edges = [member for member in status["peer"]["members"] if member["role"] == "edge"]
    others = "other edges" if status["role"] == "edge" else "edges"
    connected = f"connected to {sum(edge['connected'] for edge in edges)} of {len(edges)} {others}"
    yield "Network", connected if edges else f"it has no {others}"
    if vault := status.get("vault"):
        quota = f" of {size_text(vault['quota_bytes'])}" if vault.get("quota_bytes") else ""
        yield "Vault", f"{_counted(vault['shards'], 'shard')} in {size_text(vault['used_bytes'])}{quota}"
    if datasets := status.get("datasets"):
        yield from _data(datasets)
    if releases := status.get("releases"):
        yield "Games", f"{releases['followers']:,} connected"
        for name, model in releases["models"].items():
            yield f"Model {name}", f"{(model['stable'] or 'no version')[:12]} is stable, in release {model['release']}"
    if status["role"] == "trainer":
        yield from _studio_models(status["models"], status["training"])
    if "device" in status:
        yield from _game(status)
    if "jobs_done" in status:
        yield "Jobs", f"{status['jobs_done']:,} done, and {'one' if status['job'] else 'none'} running"
    if status["counters"]:
        yield "Events", _counts(status["counters"])


def _data(datasets: Status) -> Iterator[tuple[str, str]]:
    for name, totals in datasets["streams"].items():
        yield f"Stream {name}", f"{_counted(totals['samples'], 'sample')} in {_counted(totals['episodes'], 'episode')}"
    yield (
        "Dataset",
        f"{_counted(datasets['samples'], 'sample')} now; the newest version is {datasets['version'] or 'not made yet'}",
    )
    for label, key in (("Samples left out", "dropped_samples"), ("Shards left out", "quarantined_shards")):
        if datasets[key]:
            yield label, _counts(datasets[key])


def _studio_models(released: Status, training: Status) -> Iterator[tuple[str, str]]:
    for name in dict.fromkeys([*training, *released]):
        state = released.get(name)
        hold = f", {state['hold']} by hand" if state and state["hold"] else ""
        yield f"Model {name}", shares_text(state) + hold if state else "nothing released"
        if name in training:
            yield "", training_text(training[name])


def _game(status: Status) -> Iterator[tuple[str, str]]:
    device, capture, in_game = status["device"], status.get("capture", {}), status.get("models", {})
    consent = "on" if device["consent"] else "off, for want of consent"
    yield "Recording", f"{consent}; {_counted(capture.get('samples', 0), 'sample')} since the game started"
    if capture.get("dropped"):
        yield "Samples dropped", _counts(capture["dropped"])
    yield "To send", f"{_counted(device['outbox_shards'], 'shard')}" + ", and an erasure" * bool(device.get("erasing"))
    offered = device["releases"]["models"]
    for name in dict.fromkeys([*in_game, *offered]):
        model, offer = in_game.get(name, {}), offered.get(name, {})
        if version := model.get("version"):
            text = f"runs {version[:12]}"
        elif model:
            text = "its fallback answers"
        else:
            text = f"{(offer['version'] or 'no version')[:12]} is ready, and the game has not asked for it"
        reasons = model.get("reason"), offer.get("delayed"), *offer.get("refused", {}).values()
        yield f"Model {name}", "; ".join([text, *map(str, filter(None, reasons))])
